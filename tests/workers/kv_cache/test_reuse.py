"""Prefix reuse and the host tier, with the real model."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kimi_launch.workers.messages import Image
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner import offload
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.configs import odd_linear
from tests.support.golden import text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import assert_golden, complete, greedy, loaded_rank, merge_outputs, settings_for
from tests.support.workers.ranks import running_ranks
from tests.support.workers.transfer_faults import audit_restores, fail_restores_on_rank

pytestmark = pytest.mark.slow

CASES = text_cases("mini-k3")
OFFLOADING = {"max_seq_len": 256, "kv_cache_max_tokens": 256, "host_cache_size": 2**24}
FILLER = [(3 * i) % 251 for i in range(250)]  # takes every page of that pool


def ask(engine, name, **fields):
    """The tokens that a golden case took from the cache."""
    (output,) = complete(engine, [greedy(0, CASES[name]["prompt"], **fields)])
    assert output.token_ids == CASES[name]["greedy"]
    return output.cached_tokens


def engine_with(**changes):
    return loaded_rank(settings_for(**changes)).engine()


@pytest.mark.parametrize("changes", [{}, {"max_num_tokens": 37}])
def test_a_hit_ends_at_a_snapshot_and_a_branch_leaves_one(changes):
    engine = engine_with(**changes)
    assert [ask(engine, "len200") for _ in range(2)] == [0, 192]
    assert ask(engine, "shares200") == 192
    assert ask(engine, "shares130") == 0  # its pages were there, but no KDA state at their end
    assert complete(engine, [greedy(0, CASES["len200"]["prompt"][:131], 1)])[0].cached_tokens == 128
    assert [ask(engine, "len700") for _ in range(2)] == [192, 640]


@pytest.mark.parametrize(("name", "hit"), [("len63", 0), ("len64", 0), ("len65", 64)])
def test_a_repeat_recomputes_at_most_a_page(name, hit):
    engine = engine_with()
    assert [ask(engine, name) for _ in range(2)] == [0, hit]


def test_a_reset_leaves_running_requests_their_answers_and_nothing_to_hit():
    engine, cases = engine_with(max_num_tokens=37), [CASES["len200"], CASES["len65"]]
    assert ask(engine, "len200") == 0
    for number, case in enumerate(cases):  # one decodes from a hit, and the other is half prefilled
        engine.scheduler.add_request(greedy(number, case["prompt"]))
    outputs = engine.step()
    engine.scheduler.reset_prefix_cache()
    while engine.scheduler.has_requests:
        outputs += engine.step()
    for number, output in merge_outputs(outputs).items():
        assert_golden(output, cases[number])
    assert (outputs[0].cached_tokens, engine.scheduler.stats.cached_bytes) == (192, 0)
    assert [ask(engine, name) for name in ("len200", "len65", "len65")] == [0, 0, 64]


def test_the_next_turn_reuses_the_answer():
    engine, case = engine_with(tokens_per_block=4), CASES["len17"]
    complete(engine, [greedy(0, case["prompt"], 12)])
    # The prompt's, and one that rolled.
    assert engine.scheduler.kv_cache_manager.block_pool.snapshot_slots.num_used == 2
    (output,) = complete(engine, [greedy(1, case["prompt"] + case["greedy"][:13], 3)])
    assert (output.cached_tokens, output.token_ids) == (28, case["greedy"][13:])


def test_periodic_checkpoints():
    engine = engine_with(periodic_snapshot_interval=100)  # rounded up to whole pages
    ask(engine, "len700")
    assert ask(engine, "shares130") == 128


def test_salts_and_images_keep_prefixes_apart():
    engine, image = engine_with(), Image("a" * 64, 60, 2)
    variants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"images": (image,)},
        {"images": (replace(image, id="b"),)},
    ]
    assert [ask(engine, "len65", **fields) for fields in variants * 2] == [0] * 5 + [64] * 5


def test_no_reuse_when_it_is_off_or_the_prompt_is_scored():
    off, on = engine_with(enable_block_reuse=False), engine_with()
    assert [ask(off, "len65"), ask(off, "len65"), ask(on, "len65"), ask(on, "len65", score_prompt=True)] == [0] * 4


def test_requests_that_arrive_together_compute_their_prefix_once():
    outputs = complete(engine_with(), [greedy(index, CASES["len200"]["prompt"]) for index in range(3)])
    assert [(o.cached_tokens, o.token_ids) for o in outputs] == [
        (hit, CASES["len200"]["greedy"]) for hit in (0, 192, 192)
    ]


def test_a_cancelled_prefill_keeps_its_progress():
    engine = engine_with(max_num_tokens=75)
    engine.scheduler.add_request(greedy(0, CASES["len200"]["prompt"]))
    assert not engine.step() + engine.step()
    engine.scheduler.abort_request(0)
    assert ask(engine, "len200") == 128


def test_neighbouring_pages_go_to_the_host_in_one_copy(monkeypatch):
    runs, store = [], offload._store
    monkeypatch.setattr(offload, "_store", lambda *args: runs.append((len(args[1]), len(args[2]))) or store(*args))
    engine = engine_with(**OFFLOADING, tokens_per_block=4)
    ask(engine, "len200")
    complete(engine, [greedy(0, FILLER, 1)])
    pages, copies = max(runs)
    assert pages > 50
    assert copies <= 2  # a checkpoint lies between them


def test_requests_that_each_computed_a_prefix_end_up_sharing_its_pages():
    engine = engine_with()
    for index in range(3):
        engine.scheduler.add_request(greedy(index, CASES["len200"]["prompt"], score_prompt=True))
    outputs = engine.step()
    assert engine.scheduler.stats.used_pages == 3 + 3
    while engine.scheduler.has_requests:
        outputs += engine.step()
    assert [output.token_ids[0] for output in outputs if output.request_id == 2] == CASES["len200"]["greedy"]


def test_nothing_of_a_failed_request_stays_cached():
    rank = loaded_rank(settings_for())
    engine = rank.engine()
    ask(engine, "len65")
    rank.kv_tensors.arrays[0][1][17] = torch.nan  # the first checkpoint slot
    assert complete(engine, [greedy(0, CASES["len65"]["prompt"])])[0].finish_reason == "error"
    assert ask(engine, "len65") == 0


@pytest.mark.parametrize(("host_bytes", "hit"), [(2**24, 192), (2**19, 0), (100, 0), (0, 0)])
def test_an_evicted_prefix_returns_if_the_host_had_room(host_bytes, hit):
    rank = loaded_rank(settings_for(**OFFLOADING | {"host_cache_size": host_bytes}))
    audit_restores(rank)
    engine = rank.engine()
    ask(engine, "len200")
    complete(engine, [greedy(0, FILLER, 1)])
    assert [ask(engine, "len200"), ask(engine, "len200")] == [hit, 192]
    load = engine.scheduler.stats
    assert (load.host_hit_tokens, load.device_hit_tokens) == (hit, 192)
    assert load.host_bytes <= host_bytes


@pytest.mark.parametrize(("overlap", "hit"), [(False, 68), (True, 64)])
def test_a_preempted_request_resumes_from_the_host(overlap, hit):
    """With overlap it loses the token in flight, and so has none to run after its 68th."""
    limits = {"tokens_per_block": 4, "max_seq_len": 140, "kv_cache_max_tokens": 140}
    engine = engine_with(**OFFLOADING | limits, disable_overlap_scheduler=not overlap)
    cases = [CASES["len63"], CASES["len65"]]
    outputs = complete(engine, [greedy(i, case["prompt"]) for i, case in enumerate(cases)])
    assert [(o.token_ids, o.cached_tokens) for o in outputs] == [(case["greedy"], 0) for case in cases]
    assert (engine.scheduler.stats.preemptions, engine.scheduler.stats.host_hit_tokens) == (1, hit)


def evict_and_ask_again(ranks, prompt):
    requests = [greedy(0, prompt), greedy(1, FILLER, 1), greedy(2, prompt)]
    return [ranks.complete([request], replica_of=lambda _: 1)[0] for request in requests][::2]


@pytest.mark.parametrize(
    "layout",
    [
        ParallelConfig(1, 1),
        ParallelConfig(4, 4),
        ParallelConfig(4, 4, dcp_size=2),
        ParallelConfig(4, 4, dcp_size=4),
        ParallelConfig(4, 4, dp_size=4),
    ],
    ids=["one rank", "TEP4", "TEP4 DCP2", "TEP4 DCP4", "DEP4"],
)
def test_a_restored_prefix_has_the_stored_bytes_and_gives_the_golden_answer(layout):
    settings, case = settings_for(parallel_config=layout, **OFFLOADING), CASES["len200"]
    with running_ranks(settings, audit_restores) as ranks:
        (cold,) = ranks.complete([greedy(3, case["prompt"])], replica_of=lambda _: 1)
        warm, restored = evict_and_ask_again(ranks, case["prompt"])
    for output in (cold, warm, restored):
        assert_golden(output, case)
    assert (cold.cached_tokens, warm.cached_tokens, restored.cached_tokens) == (0, 192, 192)
    assert (ranks.load.device_hit_tokens, ranks.load.host_hit_tokens) == (192, 192)
    # Both prompts' three pages, once over all ranks, and each rank's part of their checkpoints.
    checkpoint = layout.attn_tp_size * unit_bytes(settings, "mamba")
    assert ranks.load.host_bytes == 2 * (3 * unit_bytes(settings, "mla_attention") + checkpoint)


def test_pages_whose_bytes_do_not_divide_over_the_ranks(tmp_path):
    write_random_checkpoint(odd_linear(kv_lora_rank=19), tmp_path)
    with running_ranks(
        settings_for(tmp_path, parallel_config=ParallelConfig(3, 3), tokens_per_block=4, **OFFLOADING), audit_restores
    ) as ranks:
        _, restored = evict_and_ask_again(ranks, prompt := list(range(30)))
    assert restored.cached_tokens == ranks.load.host_hit_tokens == 28
    Reference(tmp_path).check_greedy(prompt, restored.token_ids, [each.chosen for each in restored.logprobs])


def test_a_restore_that_fails_on_one_rank_is_recomputed_by_all():
    with running_ranks(
        settings_for(parallel_config=ParallelConfig(2, 2), **OFFLOADING), partial(fail_restores_on_rank, 1)
    ) as ranks:
        _, again = evict_and_ask_again(ranks, CASES["len200"]["prompt"])
    assert (again.token_ids, again.cached_tokens, ranks.load.host_hit_tokens) == (CASES["len200"]["greedy"], 0, 0)
