"""Decode context parallelism on real ranks."""

import multiprocessing
from dataclasses import replace

import pytest
import torch

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.distributed.parallel_state import disconnect, open_rendezvous
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner.batch_builder import BatchBuilder
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import PageTableUpdate, Prefill, SchedulerOutput
from kimi_launch.workers.worker import Worker
from tests.support.configs import odd_k3, odd_linear
from tests.support.golden import text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import assert_golden, greedy, settings_for
from tests.support.workers.ranks import DEADLINE_S, check_interpreted_kernels, running_ranks

pytestmark = pytest.mark.slow

PROMPTS = [[(11 * i + length) % 300 for i in range(length)] for length in (1, 70, 9, 33, 2)]
# Of three owners, the first sequence starts with none at two of them, and the second has none at owner 0.
TABLES = {1: [5, 8, 11, 3, 14, 4, 6], 2: [7, 17, 10, 13, 16, 19, 20]}
PAGE, TOKENS = 3, 20


@pytest.mark.parametrize("owners", [2, 4])
def test_golden_answers_in_small_chunks_with_preemption(owners):
    cases = [text_cases("mini-k3")[name] for name in ("len1", "len3", "len17", "len64", "len65")]
    cramped = {"tokens_per_block": 4, "max_num_tokens": 23, "max_seq_len": 96, "kv_cache_max_tokens": 128}
    with running_ranks(settings_for(parallel_config=ParallelConfig(4, 4, dcp_size=owners), **cramped)) as ranks:
        outputs = ranks.complete([greedy(i, case["prompt"]) for i, case in enumerate(cases)])
    assert ranks.load.preemptions
    for output, case in zip(outputs, cases, strict=True):
        assert_golden(output, case)


@pytest.mark.parametrize(
    ("config", "layout"),
    [(odd_linear(), ParallelConfig(3, 3, dcp_size=3)), (odd_k3(), ParallelConfig(6, 3, dcp_size=2))],
    ids=["linear TEP3 DCP3", "k3 TEP6 DCP2"],
)
def test_odd_shapes(tmp_path, config, layout):
    write_random_checkpoint(config, tmp_path)
    with running_ranks(
        settings_for(tmp_path, parallel_config=layout, max_num_tokens=40, tokens_per_block=5, max_seq_len=75)
    ) as ranks:
        outputs = ranks.complete([greedy(i, prompt, 3 + i) for i, prompt in enumerate(PROMPTS)])
    reference = Reference(tmp_path)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        reference.check_greedy(prompt, output.token_ids, [logprobs.chosen for logprobs in output.logprobs])


def chunks(prefix_lens, length):
    return [
        Prefill(slot, prefix_len, [slot * TOKENS + prefix_len + i for i in range(length)], False, [])
        for slot, prefix_len in prefix_lens
    ]


def run_of_decodes(slot, positions):
    token_ids = [slot * TOKENS + position for position in positions]
    return {"decode_slots": [slot] * len(positions), "decode_positions": [*positions], "decode_token_ids": token_ids}


@torch.inference_mode()
def attend(settings, plans, index=0, port=0):
    """The first layer's output for each of the plans' token ids, from a pool that starts full of NaN."""
    torch.set_num_threads(1)
    check_interpreted_kernels(settings)
    rank = Worker(settings, index, torch.device("cpu"))
    rank.connect("127.0.0.1", port)
    rank.load()
    rank.allocate()
    rank.kv_tensors.arrays[0][0][RESERVED + 1 :] = torch.nan
    builder, layer = BatchBuilder(settings, rank.kv_tensors, rank.parallel_state), rank.model.layers[0].attention
    outputs = {}
    for batch in map(builder.build, plans):
        all_reduce = rank.parallel_state.attn_tp_group.all_reduce
        rows = all_reduce(layer(all_reduce(rank.model.embedding.partial_sum(batch.token_ids)), batch))
        outputs |= zip(batch.token_ids.tolist(), rows.tolist(), strict=True)
    disconnect()
    return torch.tensor([outputs[token_id] for token_id in sorted(outputs)])


@pytest.mark.parametrize(
    ("changes", "backend", "tolerance"),
    [
        ({}, "torch", 1e-5),
        pytest.param({}, "triton", 1e-5, marks=pytest.mark.triton),
        ({"fp8_cache": True}, "torch", 1e-5),
        ({"dtype": "bfloat16"}, "torch", 0.04),
    ],
    ids=["FP32", "Triton", "FP8 cache", "BF16"],
)
def test_several_decode_rows_of_one_sequence_are_causal(tmp_path, changes, backend, tolerance):
    """As when drafts are verified. One rank's prefill of the whole sequences is the reference."""
    write_random_checkpoint(odd_k3("mk"), tmp_path)
    alone = settings_for(tmp_path, tokens_per_block=PAGE, max_seq_len=TOKENS, kernels=KernelPolicy(), **changes)
    grants = [PageTableUpdate(slot, 0, pages) for slot, pages in TABLES.items()]
    expected = attend(alone, [SchedulerOutput(page_table_updates=grants, prefills=chunks([(1, 0), (2, 0)], TOKENS))])

    shared = replace(alone, parallel_config=ParallelConfig(3, 3, dcp_size=3), kernels=KernelPolicy(backend))
    plans = [
        SchedulerOutput(page_table_updates=grants, prefills=chunks([(1, 0), (2, 0)], 2)),
        SchedulerOutput(prefills=chunks([(2, 2)], 8), **run_of_decodes(1, range(2, 17))),
        SchedulerOutput(prefills=chunks([(1, 17), (2, 10)], 3)),
        SchedulerOutput(**run_of_decodes(2, range(13, TOKENS))),
    ]
    store = open_rendezvous("127.0.0.1")
    with multiprocessing.get_context("forkserver").Pool(3) as pool:
        results = pool.starmap_async(attend, [(shared, plans, i, store.port) for i in range(3)], 1).get(DEADLINE_S)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)
