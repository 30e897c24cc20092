"""FlashInfer's kernels of MLA decode and prefill, done in torch, for `pretended_flashinfer`.

The stand-ins are as careless as the real kernels may be: they read whole tiles, and leave NaN for a length of 0.
"""

import math
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch

from tests.support.gpu.flashinfer import B200
from tests.support.gpu.seen_as_cuda import seeing_cuda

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

    cake = import_module("flashinfer.mla.cake_kimi_k3_mla")
    programs = import_module("flashinfer.jit.cake_kimi_k3_mla").MODULES

    def compile_cake(name, *_):
        if name not in record.variants:
            record.variants.append(name)
        return partial(_cake, record, [argument for _, argument in programs[name]["arg_plan"]])

    cake._kernel_entry = compile_cake
    cake.KimiK3MlaFp8PagedAttention.__init__ = seeing_cuda(cake.KimiK3MlaFp8PagedAttention.__init__)


def mla_prefill_kernel(record):
    def ragged(*arguments):
        record.launches.append("ragged")
        _ragged(*arguments)

    launcher = SimpleNamespace(trtllm_ragged_attention=ragged)
    import_module("flashinfer.prefill").get_trtllm_gen_fmha_module = lambda: launcher


def _ragged(out, query, keys, values, workspace, lengths, most_queries, most_rows, score_scale, out_scale, *rest):
    """Arguments come in the order of the C++ launcher's, which takes no strides for the query or the output."""
    _, batch, window, query_bounds, row_bounds, _, _, is_causal, _, _, _, lse, *_ = rest
    assert query.is_contiguous()
    assert out.is_contiguous()
    assert keys.stride(2) == values.stride(2) == 1
    assert (batch, window, most_queries, most_rows) == (1, -1, len(query), len(keys))
    assert [each.tolist() for each in (lengths, query_bounds, row_bounds)] == [
        [len(keys)],
        [0, len(query)],
        [0, len(keys)],
    ]
    assert workspace.nbytes >= 8 * query.shape[1] * math.ceil(len(query) / 256) * 256 + (1 << 20)
    if isinstance(score_scale, torch.Tensor):
        score_scale = score_scale * math.log(2)  # a tensor comes in base 2
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys.float()) * score_scale
    if is_causal:  # The last query sees the last row.
        scores += torch.full(scores.shape[1:], -torch.inf).triu(len(keys) - len(query) + 1)
    out.copy_(torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), values.float()) * out_scale)
    if lse is not None:
        lse.copy_(scores.logsumexp(dim=2).T / math.log(2))


def _cake(record, names, *arguments):
    """A main kernel that splits its contexts leaves the results to the reducer's launch."""
    given = dict(zip(names, arguments, strict=True))
    if "tmap_q" in given:
        record.launches.append("cake")
        record.main_kernel = given
        if given["num_split"] > 1:
            return
    main, sequences = record.main_kernel, len(record.main_kernel["seq_lens"])
    query, pages = (main[name].view(torch.float8_e4m3fn) for name in ("tmap_q", "tmap_k"))
    _attend(
        query.view(sequences, main["num_heads"], 576),
        pages.view(-1, 64, 576),
        main["page_table"].view(sequences, main["max_pages_per_seq"]),
        main["seq_lens"],
        main["softmax_scale_log2"] * math.log(2),
        given["bmm2_scale"],
        given["lse_scale"],
        given.get("O", given["partial_O"]).view(sequences, -1, 512),
        given["lse"].view(sequences, -1),
    )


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
    if top_k := rest[7]:  # The table names single rows, and one outside the cache reads as zeros.
        assert table.shape == (len(lengths), 1, top_k)
        assert top_k % 4 == 0
        assert keys.is_contiguous()
        keys = torch.cat([keys.float().flatten(0, 2), torch.zeros(1, keys.shape[3])])[:, None, None]
        table = table[:, 0]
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
