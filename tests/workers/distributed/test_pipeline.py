"""Pipeline stages on real ranks. tests/matrix/ mixes them with everything else."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from kimi_launch.workers.messages import Constraint, Request, SamplingParams
from kimi_launch.workers.spec.drafter_config import parse_drafter_config
from kimi_launch.workers.spec.memory.sizing import (
    PoolSizes,
    cpu_pool_sizes,
    host_page_bytes,
    host_state_bytes,
    pool_bytes,
)
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from kimi_launch.workers.startup import warm_up
from kimi_launch.workers.startup.graph_check import check_graphs
from tests.support.drafters import drafter_config
from tests.support.golden import text_cases
from tests.support.workers.engines import assert_golden, assert_same, complete, greedy, loaded_rank, settings_for
from tests.support.workers.matchers import Rising
from tests.support.workers.ranks import running_ranks
from tests.support.workers.transfer_faults import audit_restores, fail_restores_on_rank

pytestmark = pytest.mark.slow

CASES = text_cases("mini-k3")
NUM_LAYERS = len(settings_for().model.layer_types)
OFFLOADING = {"max_seq_len": 256, "kv_cache_max_tokens": 256, "host_cache_size": 2**24}
FILLER = [(3 * i) % 251 for i in range(250)]  # takes every page of that pool
# The first stage has one KDA layer, and the second has one MLA layer after two of KDA.
LOPSIDED = 1, 3, NUM_LAYERS - 4


def staged(partition, tp_size=1, dp_size=1, dcp_size=1, **changes):
    layout = ParallelConfig(tp_size, tp_size, dp_size, dcp_size, len(partition))
    return settings_for(parallel_config=layout, pp_partition=partition, **changes)


def check_golden(ranks, *names):
    outputs = ranks.complete([greedy(number, CASES[name]["prompt"]) for number, name in enumerate(names)])
    for output, name in zip(outputs, names, strict=True):
        assert_golden(output, CASES[name])
    return outputs


def check_graphs_now(rank):
    check_graphs(rank.runner)


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp_size": 2, "dcp_size": 2}, {"tp_size": 2, "dp_size": 2}],
    ids=["PP2", "TEP2xPP2 with DCP2", "DEP2xPP2"],
)
def test_golden_answers_from_the_predicted_bytes(layout):
    sizes = {"max_num_tokens": 37, "min_sequence_parallel_tokens": 3, "cuda_graph_batch_sizes": (1, 3)}
    sizes["cuda_graph_prefill_tokens"] = (8, 30)
    settings = staged((5, NUM_LAYERS - 5), **layout, **sizes)
    stages, tp_size = settings.for_each_stage(), settings.parallel_config.tp_size
    pools = PoolSizes.common(map(cpu_pool_sizes, stages))
    predicted = [
        (rank_weights_bytes(each.model, each.parallel_config, "float32", stage=each.stage), pool_bytes(each, pools))
        for each in stages
    ]
    with running_ranks(settings, check_graphs_now) as ranks:
        allocated = [(status.weights_bytes, status.cache_bytes) for status in ranks.take_statuses()]
        assert sorted(allocated) == sorted(predicted * tp_size)
        check_golden(ranks, "len1", "len17", "len63", "len65", "len200")


def capture_graphs(rank):
    warm_up._capture_graphs(rank.runner, lambda work: work)
    check_graphs(rank.runner)


def test_stages_capture_together_although_only_the_last_has_a_drafters_graphs():
    drafter = parse_drafter_config(drafter_config(settings_for().model))
    settings = staged((5, NUM_LAYERS - 5), drafter=drafter, max_draft_len=2, cuda_graph_batch_sizes=(1, 2))
    with running_ranks(settings, capture_graphs) as ranks:
        check_golden(ranks, "len17", "len3")


def restore_after_eviction(ranks):
    check_golden(ranks, "len200")
    ranks.complete([greedy(1, FILLER, 1)])
    return check_golden(ranks, "len200")[0].cached_tokens, ranks.load.host_hit_tokens


def test_every_stage_restores_the_bytes_that_it_stored():
    settings = staged(LOPSIDED, tp_size=2, **OFFLOADING)
    with running_ranks(settings, audit_restores) as ranks:
        assert restore_after_eviction(ranks) == (192, 192)
    # Every rank of the three stages has room for both prompts' three pages and snapshots, whatever it keeps there.
    assert ranks.load.host_bytes == 6 * 2 * (3 * host_page_bytes(settings) + host_state_bytes(settings))


@pytest.mark.parametrize("stage", range(3))
def test_a_restore_that_fails_in_one_stage_is_recomputed_by_all(stage):
    with running_ranks(staged(LOPSIDED, **OFFLOADING), partial(fail_restores_on_rank, stage)) as ranks:
        assert restore_after_eviction(ranks) == (0, 0)


def with_rising_grammars(rank):
    rank.serve = partial(rank.serve, matchers=Rising)


@pytest.mark.parametrize("graphs", [(), (1, 2, 4)])
def test_drafts_grammars_and_scores_are_those_of_one_stage(graphs):
    repeating = [5, 6, 7, 8] * 6
    sampling = SamplingParams(temperature=1.0, seed=1, logprobs=1, logit_bias={5: 7.0, 6: 7.0}, presence_penalty=0.5)
    requests = [
        Request(id=0, prompt=repeating, max_tokens=40, sampling=sampling),
        Request(id=1, prompt=repeating[:9], max_tokens=30, sampling=replace(sampling, seed=2)),
        greedy(2, CASES["len65"]["prompt"], score_prompt=True),
        greedy(3, list(range(1, 40)), 12, constraint=Constraint("")),
    ]
    sizes = {"tokens_per_block": 4, "max_num_tokens": 24}
    expected = complete(loaded_rank(settings_for(**sizes)).engine(Rising), requests)
    sizes["cuda_graph_prefill_tokens"] = (8, 20)
    settings = staged(LOPSIDED, **sizes, max_draft_len=3, draft_backoff=False, cuda_graph_batch_sizes=graphs)
    with running_ranks(settings, with_rising_grammars) as ranks:
        outputs = ranks.complete(requests)
        assert 0 < ranks.load.accepted_tokens < ranks.load.drafted_tokens
        # This resumes from a state snapshot that the earlier stages took by a replay.
        turn = greedy(4, repeating + outputs[0].token_ids)
        (resumed,) = ranks.complete([turn])
    assert_same(outputs, expected)
    torch.testing.assert_close(
        *([each.chosen for each in found[2].prompt_logprobs] for found in (outputs, expected)), rtol=0, atol=1e-3
    )
    assert resumed.cached_tokens == 60
    assert_same([resumed], complete(loaded_rank(settings_for(**sizes)).engine(), [turn]))
