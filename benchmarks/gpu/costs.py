"""A call cannot do without these bytes and FLOPs: each input is read once, and no workspace counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.gpu.calls import Call
from kimi_launch.kernels.registry import mla_prefill_plan
from kimi_launch.workers.startup.self_check.arguments import named_tensors


class Cost(NamedTuple):
    bytes: int
    flops: int = 0  # of matrix products and recurrences


def tensor_bytes(*values: Any) -> int:
    return sum(tensor.nbytes for _, tensor in named_tensors(values))


def call_cost(call: Call, result: Any) -> Cost:
    """An operator with no rule of its own reads all its arguments. Every operator writes its result."""
    rule = _RULES.get(call.operator)
    cost = rule(**call.arguments) if rule else Cost(tensor_bytes(call.arguments))
    return Cost(cost.bytes + tensor_bytes(result), cost.flops)


def _delta_rule_flops(tokens: int, state: Tensor) -> int:
    return 7 * tokens * state[0].numel()  # the decay, and a multiply-add each to recall, write and read


def _short_conv(x, weight, window, slots, **_) -> Cost:
    return Cost(tensor_bytes(x, weight) + len(slots) * window[0].nbytes)


def _kda_prefill(inputs, state, spans, **_) -> Cost:
    passes = sum(2 if prefix_len else 1 for prefix_len in spans.prefix_lens)
    return Cost(tensor_bytes(inputs) + passes * state[0].nbytes, _delta_rule_flops(len(inputs.qkv), state))


def _kda_decode(inputs, weights, window, state, slots, decay_up=None) -> Cost:
    moved = tensor_bytes(inputs, weights, decay_up) + 2 * len(slots) * tensor_bytes(window[0], state[0])
    return Cost(moved, _delta_rule_flops(len(slots), state))


def _kda_verify(inputs, weights, window, state, runs, records) -> Cost:
    recorded = runs.tokens * tensor_bytes(*(each[0, 0] for each in records))
    moved = tensor_bytes(inputs, weights) + runs.table.shape[1] * tensor_bytes(window[0], state[0]) + recorded
    return Cost(moved, _delta_rule_flops(runs.tokens, state))


def _kda_replay(window, state, records, orders) -> Cost:
    replayed = int(orders[0].sum()) * records.steps[:, 0, 0].nbytes
    return Cost(2 * orders.shape[1] * tensor_bytes(window[:, 0], state[:, 0]) + replayed)


def _mla_store(query, rows, pages, **_) -> Cost:
    return Cost(tensor_bytes(query, rows) + len(rows) * pages[0, 0].nbytes)


def _mla_prefill(query, kv_up, pages, spans, **_) -> Cost:
    _, heads, key = query.shape
    value = kv_up.shape[1] - (key - (pages.shape[2] - kv_up.shape[2]))
    sizes, flops = list(zip(spans.lengths, spans.prefix_lens, strict=True)), 0
    for which, in_latent_space in mla_prefill_plan.groups(sizes):
        widths = pages.shape[2] + kv_up.shape[2] if in_latent_space else key + value
        for n, prefix_len in sizes[which]:
            flops += 2 * (n if in_latent_space else n + prefix_len) * kv_up.numel()
            flops += 2 * (n * prefix_len + n * (n + 1) // 2) * heads * widths
    return Cost(tensor_bytes(query, kv_up) + sum(map(sum, sizes)) * pages[0, 0].nbytes, flops)


def _distinct_rows(page_table: Tensor, seq_lens: Tensor) -> int:
    """The tokens of a verified run have the same pages."""
    return sum(dict(sorted(zip(page_table[:, 0].tolist(), seq_lens.tolist(), strict=True))).values())


def _mla_decode(query, pages, page_table, seq_lens, latent, **_) -> Cost:
    flops = 2 * int(seq_lens.sum()) * query.shape[1] * (query.shape[2] + latent)
    return Cost(query.nbytes + _distinct_rows(page_table, seq_lens) * pages[0, 0].nbytes, flops)


def _key_bytes(keys) -> int:
    return sum(array[0, 0].nbytes for array in keys if array is not None)


def _indexer_store(keys, norm, cache, **_) -> Cost:
    return Cost(tensor_bytes(keys, norm) + len(keys) * _key_bytes(cache))


def _indexer_prefill(queries, keys, spans, top_k, **_) -> Cost:
    """A token that chooses every position needs no scores."""
    sizes = zip(spans.lengths, spans.prefix_lens, strict=True)
    scored = [range(max(prefix_len, top_k) + 1, prefix_len + n + 1) for n, prefix_len in sizes]
    moved = tensor_bytes(queries) + sum(lengths[-1] for lengths in scored if lengths) * _key_bytes(keys)
    return Cost(moved, 2 * sum(map(sum, scored)) * queries.query[0].numel())


def _indexer_decode(queries, keys, page_table, seq_lens, **_) -> Cost:
    moved = tensor_bytes(queries) + _distinct_rows(page_table, seq_lens) * _key_bytes(keys)
    return Cost(moved, 2 * int(seq_lens.sum()) * queries.query[0].numel())


def _sparse_mla(query, pages, selection, latent, **_) -> Cost:
    """Each token reads its own rows, though others may have chosen them too."""
    chosen = int(selection.counts.sum())
    moved = query.nbytes + chosen * (pages[0, 0].nbytes + selection.rows.element_size())
    return Cost(moved, 2 * chosen * query.shape[1] * (query.shape[2] + latent))


def _experts(x, expert_ids, weights, gate_up, down, first=0, **_) -> Cost:
    held, hidden, width = len(down.values), x.shape[1], gate_up.values.shape[1] // 2
    here = (expert_ids >= first) & (expert_ids < first + held)
    matrices = len(expert_ids[here].unique()) * tensor_bytes(gate_up, down) // held
    moved = matrices + int(here.any(dim=1).sum()) * x[0].nbytes + tensor_bytes(expert_ids, weights)
    return Cost(moved, 6 * int(here.sum()) * hidden * width)


def _residual_mix(running, update, mix, norm, **_) -> Cost:
    return Cost(tensor_bytes(running, update, mix, norm) + (0 if update is None else running.nbytes))


def _head_product(x, matrices, gate=None, rotations=None) -> Cost:
    return Cost(tensor_bytes(x, matrices, gate, rotations), 2 * len(x) * matrices.numel())


def _fp8_linear(x, values, scales, add=None, **_) -> Cost:
    return Cost(tensor_bytes(x, values, scales, add), 2 * len(x) * values.numel())


def _route(logits, bias, cast=None, **_) -> Cost:
    return Cost(tensor_bytes(logits, bias, cast))


def _sliced_linear(x, matrices, inputs, norm=None, add=None, **_) -> Cost:
    read = [x if norm else x[:, inputs.start : inputs.stop], add, norm and norm.weight[inputs.start : inputs.stop]]
    read += [(values[:, inputs.start : inputs.stop], scales) for values, scales in matrices]
    return Cost(tensor_bytes(read), 2 * len(x) * len(inputs) * sum(len(matrix.values) for matrix in matrices))


def _block_attention(query, block, cached, cached_lse, **_) -> Cost:
    flops = 2 * block.shape[1] * (query.numel() + cached.numel())
    return Cost(tensor_bytes(query, block, cached, cached_lse), flops)


def _markov_draw(scores, head, **_) -> Cost:
    moved = tensor_bytes(scores, head.unembeddings, head.embeddings[: len(scores)])
    return Cost(moved, 2 * len(scores) * head.unembeddings.numel())


_RULES: dict[str, Callable[..., Cost]] = {
    "short_conv": _short_conv,
    "kda_prefill": _kda_prefill,
    "kda_decode": _kda_decode,
    "kda_verify": _kda_verify,
    "kda_replay": _kda_replay,
    "mla_store": _mla_store,
    "mla_prefill": _mla_prefill,
    "mla_decode": _mla_decode,
    "indexer_store": _indexer_store,
    "indexer_prefill": _indexer_prefill,
    "indexer_decode": _indexer_decode,
    "sparse_mla": _sparse_mla,
    "experts": _experts,
    "residual_mix": _residual_mix,
    "head_product": _head_product,
    "fp8_linear": _fp8_linear,
    "route": _route,
    "sliced_linear": _sliced_linear,
    "block_attention": _block_attention,
    "markov_draw": _markov_draw,
}
