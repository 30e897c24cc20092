"""FlashInfer's two kernels of MLA decode, done in torch, for `pretended_flashinfer`.

The stand-ins are as careless as the real kernels may be: they read whole tiles, and leave NaN for a length of 0.
"""

import math
from importlib import import_module
from types import SimpleNamespace

import torch

from tests.support.gpu.flashinfer import B200

TILE_ROWS = 128


def mla_decode_kernels(record):
    import_module("flashinfer.cute_dsl.utils").get_num_sm = lambda _: B200.multi_processor_count

    def trtllm_gen(*arguments):
        record.launches.append("trtllm-gen")
        _trtllm_gen(*arguments)

    def cute_dsl(*arguments):
        record.launches.append("cute-dsl")
        _cute_dsl(*arguments)

    def compile_cute_dsl(**variant):
        if variant not in record.variants:
            record.variants.append(variant)
        return cute_dsl

    launcher = SimpleNamespace(trtllm_paged_attention_decode=trtllm_gen)
    import_module("flashinfer.mla._batch_mla._backends.trtllm_gen_backend").get_trtllm_gen_fmha_module = lambda: (
        launcher
    )
    import_module("flashinfer.cute_dsl.attention.monolithic.mla_decode")._get_compiled_mla_kernel = compile_cute_dsl


def _trtllm_gen(out, _, query, keys, values, workspace, counters, table, lengths, tokens, longest, *rest):
    """Arguments come in the order of the C++ launcher's, whose checks and workspace layout are restated here."""
    score_scale, out_scale, *_ = rest
    lse, lse_scale = rest[17:19]
    assert tokens == 1
    assert query.dtype == keys.dtype
    assert query.is_contiguous()
    assert lengths.max() <= longest
    assert not counters.any()
    statistics, guard, split_parts = 8 * 256 * lse.numel(), 1 << 20, B200.multi_processor_count * 64 * (8 + 4 * 512)
    assert workspace.nbytes >= statistics + guard + split_parts
    if isinstance(score_scale, torch.Tensor):
        score_scale = score_scale * math.log(2)  # a tensor comes in base 2
    _attend(query, keys[:, 0], table, lengths, score_scale, out_scale, lse_scale, out[:, 0], lse)


def _cute_dsl(query, query_rope, keys, keys_rope, table, out, lse, workspace, splits, lengths, *rest):
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (query, query_rope, keys, keys_rope, table, lengths))
    query, keys = torch.cat([query, query_rope], dim=-1), torch.cat([keys, keys_rope], dim=-1)
    _attend(query[:, 0], keys, table, lengths, *rest[-3:], out[:, 0], lse[:, 0])


def _attend(query, pages, table, lengths, score_scale, out_scale, lse_scale, out, lse):
    assert table.dtype == lengths.dtype == torch.int32
    assert table.is_contiguous()
    assert lengths.is_contiguous()
    pages = pages.float()
    for index, length in enumerate(lengths.tolist()):
        entries = math.ceil(length / TILE_ROWS) * TILE_ROWS // pages.shape[1]
        rows = pages[table[index, :entries]].flatten(0, 1)
        scores = query[index].float() @ rows.T * score_scale
        scores[:, length:] = -torch.inf
        out[index] = scores.softmax(dim=1) @ rows[:, : out.shape[2]] * out_scale if length else torch.nan
        lse[index] = scores.logsumexp(dim=1) / math.log(2) * lse_scale if length else torch.nan
