"""Sparse attention's counts and workspace bounds, against its calls at K3.1's shapes on `meta` tensors."""

import pytest
import torch

from benchmarks.gpu.calls import Call
from benchmarks.gpu.costs import call_cost, tensor_bytes
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection
from kimi_launch.kernels.registry import dsa_sizes
from kimi_launch.kernels.suite import load_kernel
from kimi_launch.orchestrator.simulator.cost.dsa_operators import Indexer, sparse_mla
from kimi_launch.orchestrator.simulator.cost.operators import MlaHeads, Span
from kimi_launch.workers.spec.model_config import read_config
from tests.support.golden import K3_SHAPES
from tests.support.gpu.meta import META, MemoryTrace
from tests.support.gpu.triton_trace import recorded_launches

pytestmark = pytest.mark.triton

MODEL = read_config(K3_SHAPES.with_name("kimi-k3.1-shapes"))
INDEXER, TOP_K, FP8 = Indexer(MODEL.dsa, 2, 1), 2048, torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def traced(operator, backend, **arguments):
    """Returns the result, the launches, and the most bytes that existed beside the result."""
    kernel = load_kernel(operator, backend, META)
    with recorded_launches() as launches, MemoryTrace() as trace:
        result = kernel(**arguments)
    return result, len(launches), trace.peak - tensor_bytes(result)


def indexer_arguments(tokens, sequences, positions):
    return {
        "queries": IndexQueries(empty(tokens, 32, 128), empty(tokens, 32)),
        "keys": IndexKeys(empty(9, 64, 128, dtype=FP8), empty(9, 64, 1, dtype=torch.float32)),
        "page_table": empty(sequences, positions // 64, dtype=torch.int32),
        "top_k": TOP_K,
    }


@pytest.mark.parametrize("spans", [[Span(200, 2**20 - 200), Span(3000, 0), Span(5, 9)], [Span(100, 1990)]])
def test_a_prefill(spans):
    tokens, positions = sum(span.tokens for span in spans), max(map(sum, spans))
    arguments = indexer_arguments(tokens, len(spans), 2**20) | {
        "spans": PrefillMetadata(*zip(*spans, strict=True), META)
    }
    result, launches, workspace = traced("indexer_prefill", "triton", **arguments)
    scores, top_k, _ = INDEXER.prefill(spans)
    assert scores.launches + top_k.launches == launches
    assert (scores.bytes, scores.flops) == call_cost(Call("indexer_prefill", arguments), result)
    assert workspace == pytest.approx(dsa_sizes.triton_indexer_bytes(tokens, positions, TOP_K), rel=0.1)
    assert workspace <= dsa_sizes.triton_indexer_bytes(tokens, positions, TOP_K)


@pytest.mark.parametrize(("tokens", "positions"), [(130, 2**20), (9, 8192)])
def test_a_decode(tokens, positions):
    arguments = indexer_arguments(tokens, tokens, positions) | {"seq_lens": empty(tokens, dtype=torch.int32)}
    _, launches, workspace = traced("indexer_decode", "triton", **arguments)
    assert sum(work.launches for work in INDEXER.decode(tokens, positions, 0)) == launches
    assert workspace <= dsa_sizes.triton_indexer_bytes(tokens, positions, TOP_K)


@pytest.mark.parametrize(("tokens", "positions"), [(2, 2**20), (70, 4096)])
def test_torchs_indexer_stays_within_its_bound(tokens, positions):
    arguments, spans = (
        indexer_arguments(tokens, tokens, positions),
        PrefillMetadata((tokens,), (positions - tokens,), META),
    )
    *_, decode = traced("indexer_decode", "torch", **arguments, seq_lens=empty(tokens, dtype=torch.int32))
    *_, prefill = traced("indexer_prefill", "torch", **indexer_arguments(tokens, 1, positions), spans=spans)
    bound = dsa_sizes.torch_indexer_bytes(tokens, positions, TOP_K, 32, 128)
    assert bound / 4 < max(decode, prefill) <= bound


@pytest.mark.parametrize(("tokens", "heads"), [(1, 6), (148, 6), (149, 6), (16, 96), (50, 96)])
def test_attention(tokens, heads):
    selection = Selection(empty(tokens, TOP_K, dtype=torch.int32), empty(tokens, dtype=torch.int32))
    arguments = {"query": empty(tokens, heads, 576), "pages": empty(9, 64, 576), "selection": selection}
    _, launches, workspace = traced("sparse_mla", "triton", **arguments, latent=512, scale=1.0)
    assert sparse_mla(MlaHeads(heads, MODEL.mla, 2, 2), TOP_K, tokens, 0).launches == launches
    assert workspace <= dsa_sizes.triton_attention_bytes(tokens, heads, 512, TOP_K)
    if tokens < 20:
        *_, workspace = traced("sparse_mla", "torch", **arguments, latent=512, scale=1.0)
        assert workspace <= dsa_sizes.torch_attention_bytes(tokens, heads, 576, TOP_K)
