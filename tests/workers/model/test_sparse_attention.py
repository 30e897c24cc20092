"""K3.1's sparse attention in the engine. tests/matrix/ and tests/e2e/ add ranks, drafts and HTTP."""

import pytest
import torch

from kimi_launch.workers.batching import share_of_spans
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from tests.support.configs import odd_k3, with_indexer
from tests.support.golden import LOGIT_TOLERANCE, MINI_K31, golden_tensors, text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import assert_golden, complete, greedy, loaded_rank, settings_for
from tests.workers.model.test_decoder import check_against_reference

CASES = text_cases("mini-k31")


def test_the_naive_reference_chooses_the_golden_positions_and_gives_the_golden_logits():
    reference, golden, case = Reference(MINI_K31), golden_tensors("mini-k31"), CASES["len65"]
    logits = reference.logits(case["prompt"] + case["greedy"][:-1])[-16:]
    assert (logits - golden["len65.logits"]).abs().max() < LOGIT_TOLERANCE
    for layer in (3, 7, 8):
        expected = golden[f"len65.layer{layer}.chosen"].bool()
        assert torch.equal(
            reference.chosen[f"model.layers.{layer}.self_attn"][: len(expected), : len(expected)], expected
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "max_num_tokens": 37,
            "tokens_per_block": 5,
            "cuda_graph_batch_sizes": (2, 8),
            "cuda_graph_prefill_tokens": (24,),
        },
    ],
    ids=["whole", "small chunks, padded"],
)
def test_golden_answers(changes):
    engine = loaded_rank(settings_for(MINI_K31, **changes)).engine()
    outputs = complete(engine, [greedy(index, case["prompt"]) for index, case in enumerate(CASES.values())])
    for output, case in zip(outputs, CASES.values(), strict=True):
        assert_golden(output, case)


def test_one_head_ties_at_zero_and_a_prefill_attends_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.registry.dsa_sizes.MAX_SPARSE_QUERIES", 1)
    write_random_checkpoint(with_indexer(odd_k3("km"), heads=1, dim=7, top_k=9), tmp_path)
    check_against_reference(tmp_path, max_num_tokens=50, tokens_per_block=3)


def test_a_share_of_the_tokens_may_begin_and_end_inside_spans():
    spans = [(5, 100), (2, 0), (6, 30)]
    assert share_of_spans(spans, 3, 9) == {0: (2, 103), 1: (2, 0), 2: (2, 30)}
    assert share_of_spans(spans, 5, 7) == {1: (2, 0)}
    assert share_of_spans(spans, 13, 16) == {}
