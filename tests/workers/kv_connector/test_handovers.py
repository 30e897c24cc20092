"""Prompts that real ranks of one layout prefill, and those of another decode. tests/matrix/ adds the router."""

import json
import time
from dataclasses import replace
from functools import partial

import pytest

from kimi_launch.workers.messages import EngineCoreInput, KVSource, KVTransferParams
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.drafters import drafter_config, write_drafter
from tests.support.golden import MINI_K31, MODELS, text_cases
from tests.support.images import TWO_IMAGES, golden_pixels, with_images
from tests.support.needs import need_nixl
from tests.support.workers.engines import (
    assert_golden,
    assert_same,
    complete,
    greedy,
    loaded_rank,
    merge_outputs,
    settings_for,
)
from tests.support.workers.ranks import DEADLINE_S, running_sides
from tests.workers.runner.test_dspark import watch_rank

pytestmark = pytest.mark.slow

CASES = text_cases("mini-k3")
TEP2 = {"parallel_config": ParallelConfig(2, 2)}
PP2 = {"parallel_config": ParallelConfig(1, 1, pp_size=2), "pp_partition": (5, 4)}
DEP2 = {"parallel_config": ParallelConfig(2, 2, dp_size=2)}
TEP2_DCP2 = {"parallel_config": ParallelConfig(2, 2, dcp_size=2)}


def sides(settings, prefill, decode, prepare=None):
    return running_sides(
        replace(settings, role="prefill", **prefill), replace(settings, role="decode", **decode), prepare
    )


def hand_over(prefill, decode, requests):
    """Relays as the controller does. Returns the outputs, having required that each prompt but its last token moved."""

    def send_to_decode(request_id, inputs):
        for replica, channel in enumerate(decode.channels):
            channel.commands.put(inputs if request_id % len(decode.channels) == replica else EngineCoreInput())

    (exporter,) = prefill.channels
    for request in requests:
        export = KVTransferParams(len(request.prompt) - 1)
        exporter.commands.put(EngineCoreInput([replace(request, kv_transfer_params=export)]))
        imported = replace(request, kv_transfer_params=replace(export, source=KVSource(0, 0, 0)))
        send_to_decode(request.id, EngineCoreInput([imported]))
    outputs, ended_imports, deadline = [], {}, time.monotonic() + DEADLINE_S
    while sum(output.finish_reason is not None for output in outputs) < len(requests):
        assert time.monotonic() < deadline, f"the requests have not ended after {DEADLINE_S} s"
        while found := prefill.poll(0):
            for offer in found[1].kv_offers:
                send_to_decode(offer.request_id, EngineCoreInput(kv_offers=[offer]))
        if found := decode.poll(0.005):
            outputs += found[1].outputs
            ended_imports |= found[1].ended_imports
            if found[1].ended_imports:
                exporter.commands.put(EngineCoreInput(aborted_ids=list(found[1].ended_imports)))
    assert ended_imports == {request.id: True for request in requests}
    merged = merge_outputs(outputs)
    return [merged[request.id] for request in requests]


def test_golden_answers_when_replicas_gather_the_heads_over_nixl():
    need_nixl()
    cases = [CASES[name] for name in ("len3", "len64", "len65", "len200")]
    requests = [greedy(index, case["prompt"]) for index, case in enumerate(cases)]
    requests.append(with_images(len(cases), TWO_IMAGES["prompt"], golden_pixels()))
    with sides(settings_for(kv_transport="nixl", max_num_tokens=96), TEP2, DEP2) as (prefill, decode):
        outputs = hand_over(prefill, decode, requests)
    assert decode.transport == "NIXL"
    for output, case in zip(outputs, [*cases, TWO_IMAGES], strict=True):
        assert_golden(output, case)


def test_golden_answers_and_the_same_drafts_when_stages_share_out_heads_and_pages(tmp_path):
    folder, log = write_drafter(drafter_config(read_config(MODELS["mini-k3"])), tmp_path), tmp_path / "proposals"
    drafting = {"drafter": read_drafter_config(folder), "drafter_checkpoint": folder, "max_draft_len": 3}
    settings = settings_for(kv_transport="torch", tokens_per_block=16, max_num_tokens=40, **drafting)
    moved = greedy(0, CASES["len63"]["prompt"])
    in_place = replace(moved, id=1, cache_salt="apart", sampling=replace(moved.sampling, seed=1))
    with sides(settings, PP2, TEP2_DCP2, partial(watch_rank, log, None)) as (prefill, decode):
        outputs = hand_over(prefill, decode, [moved]) + decode.complete([in_place])
    for output in outputs:
        assert_golden(output, CASES["len63"])
    drafts = {}, {}  # by seed, and then by position
    for seed, position, drafted, _ in map(json.loads, log.read_text().splitlines()):
        drafts[seed][position] = drafted
    shared = sorted(drafts[0].keys() & drafts[1].keys())
    assert len(shared) >= 4
    assert [drafts[0][position] for position in shared] == [drafts[1][position] for position in shared]


def test_the_indexers_keys_and_scales_move_with_an_fp8_cache():
    """An FP8 cache has no golden answers, so one rank gives them."""
    settings, cases = settings_for(MINI_K31, kv_transport="torch", fp8_cache=True), text_cases("mini-k31")
    requests = [greedy(index, cases[name]["prompt"], 6) for index, name in enumerate(["len40", "len330"])]
    with sides(settings, PP2, DEP2) as (prefill, decode):
        outputs = hand_over(prefill, decode, requests)
    assert_same(outputs, complete(loaded_rank(settings).engine(), requests))
