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
from tests.support.workers.kv_source import kill, suspend
from tests.support.workers.ranks import DEADLINE_S, running_sides
from tests.workers.runner.test_dspark import watch_rank

pytestmark = pytest.mark.slow

CASES = text_cases("mini-k3")
TEP2 = {"parallel_config": ParallelConfig(2, 2)}
PP2 = {"parallel_config": ParallelConfig(1, 1, pp_size=2), "pp_partition": (5, 4)}
DEP2 = {"parallel_config": ParallelConfig(2, 2, dp_size=2)}
TEP2_DCP2 = {"parallel_config": ParallelConfig(2, 2, dcp_size=2)}


def sides(settings, prefill, decode, prepare=None):
    if settings.kv_transport == "nixl":
        need_nixl()
    return running_sides(
        replace(settings, role="prefill", **prefill), replace(settings, role="decode", **decode), prepare
    )


def hand_over(prefill, decode, requests, fault=None):
    """Relays as the controller does. Returns the outputs, having required that each prompt but its last token moved.

    `fault` is called before the last offer of the only request is relayed, whose import must then fail.
    """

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
    is_source_up = True
    while sum(output.finish_reason is not None for output in outputs) < len(requests):
        assert time.monotonic() < deadline, f"the requests have not ended after {DEADLINE_S} s"
        while is_source_up and (found := prefill.poll(0)):
            for offer in found[1].kv_offers:
                if fault and offer.slot is not None:
                    is_source_up = False
                    fault()
                send_to_decode(offer.request_id, EngineCoreInput(kv_offers=[offer]))
        if found := decode.poll(0.005):
            outputs += found[1].outputs
            decode.loads.append(found[1].scheduler_stats)
            ended_imports |= found[1].ended_imports
            if found[1].ended_imports:
                exporter.commands.put(EngineCoreInput(aborted_ids=list(found[1].ended_imports)))
    assert ended_imports == {request.id: not fault for request in requests}
    merged = merge_outputs(outputs)
    return [merged[request.id] for request in requests]


def test_golden_answers_when_replicas_gather_the_heads_over_nixl():
    cases = [CASES[name] for name in ("len3", "len64", "len65", "len200")]
    requests = [greedy(index, case["prompt"]) for index, case in enumerate(cases)]
    requests.append(with_images(len(cases), TWO_IMAGES["prompt"], golden_pixels()))
    with sides(settings_for(kv_transport="nixl", max_num_tokens=96), TEP2, DEP2) as (prefill, decode):
        outputs = hand_over(prefill, decode, requests)
    assert decode.transport == "NIXL"
    for output, case in zip(outputs, [*cases, TWO_IMAGES], strict=True):
        assert_golden(output, case)


@pytest.mark.parametrize("transport", ["nixl", "torch"])
def test_golden_answers_and_the_same_drafts_when_stages_share_out_heads_and_pages(tmp_path, transport):
    folder, log = write_drafter(drafter_config(read_config(MODELS["mini-k3"])), tmp_path), tmp_path / "proposals"
    drafting = {"drafter": read_drafter_config(folder), "drafter_checkpoint": folder, "max_draft_len": 3}
    settings = settings_for(kv_transport=transport, tokens_per_block=16, max_num_tokens=40, **drafting)
    moved = greedy(0, CASES["len63"]["prompt"])
    in_place = replace(moved, id=1, cache_salt="apart", sampling=replace(moved.sampling, seed=1))
    with sides(settings, PP2, TEP2_DCP2, partial(watch_rank, log, None)) as (prefill, decode):
        outputs = hand_over(prefill, decode, [moved]) + decode.complete([in_place])
        proposals = log.read_text().splitlines()
        assert_golden(*hand_over(prefill, decode, [with_images(2, TWO_IMAGES["prompt"], golden_pixels())]), TWO_IMAGES)
    for output in outputs:
        assert_golden(output, CASES["len63"])
    drafts = {}, {}  # by seed, and then by position
    for seed, position, drafted, _ in map(json.loads, proposals):
        drafts[seed][position] = drafted
    shared = sorted(drafts[0].keys() & drafts[1].keys())
    assert len(shared) >= 4
    assert [drafts[0][position] for position in shared] == [drafts[1][position] for position in shared]


def test_golden_answers_of_sparse_attention_when_only_what_the_receiver_lacks_is_sent():
    settings, case = settings_for(MINI_K31, kv_transport="nixl", tokens_per_block=16), text_cases("mini-k31")["len330"]
    with sides(settings, TEP2, TEP2_DCP2) as (prefill, decode):
        hand_over(prefill, decode, [greedy(0, case["prompt"][: 13 * 16 + 1], 1)])
        assert decode.load.imported_tokens == 13 * 16
        assert_golden(*hand_over(prefill, decode, [greedy(1, case["prompt"])]), case)
        assert decode.load.imported_tokens == len(case["prompt"]) - 1  # No token has come twice.


@pytest.mark.parametrize(("transport", "fault"), [("nixl", kill), ("torch", suspend)])
def test_a_source_that_fails_one_of_two_readers_costs_a_recompute(transport, fault):
    settings = settings_for(kv_transport=transport, kv_transfer_timeout_s=2, tokens_per_block=16, max_num_tokens=40)
    with sides(settings, TEP2, TEP2_DCP2) as (prefill, decode):
        request, victim = greedy(0, CASES["len65"]["prompt"]), prefill.processes[1]
        assert_golden(*hand_over(prefill, decode, [request], partial(fault, victim)), CASES["len65"])
        assert_golden(*decode.complete([replace(request, id=1)]), CASES["len65"])  # It has cached nothing wrong.
        prefill.kill()


def test_the_indexers_keys_and_scales_move_with_an_fp8_cache():
    """An FP8 cache has no golden answers, so one rank gives them."""
    settings, cases = settings_for(MINI_K31, kv_transport="torch", fp8_cache=True), text_cases("mini-k31")
    requests = [greedy(index, cases[name]["prompt"], 6) for index, name in enumerate(["len40", "len330"])]
    with sides(settings, PP2, DEP2) as (prefill, decode):
        outputs = hand_over(prefill, decode, requests)
    assert_same(outputs, complete(loaded_rank(settings).engine(), requests))
