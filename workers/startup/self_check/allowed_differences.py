"""Some operators' contracts leave part of the result open, and a difference there must not count against a kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_launch.kernels.draft.markov_draw import MarkovHead, draft_tokens
from kimi_launch.kernels.mla.cache_rows import FP8, FP8_MAX
from kimi_launch.kernels.moe.fused_moe import SortedPairs
from kimi_launch.kernels.sampling import FAILED_ARGMAX, NO_ARGMAX, unpack_argmax
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.startup.self_check.selections import judge_choice

_TOP_P_SLACK = 1e-3  # sums over the vocabulary depend on their order


@dataclass(frozen=True)
class ComparedCall:
    """A compared call holds what a kernel and its torch version each made of the same arguments."""

    torch_version: Callable[..., Any]
    given: dict[str, Any]  # the arguments as they were before it
    actual: dict[str, Tensor]  # `result` and the arguments, as the chosen version left them
    expected: dict[str, Tensor]  # and as torch's did

    def compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        self.actual[name], self.expected[name] = actual, expected

    def take(self, name: str) -> tuple[Tensor, Tensor]:
        return self.actual.pop(name), self.expected.pop(name)


def keep_what_is_defined(operator: str, call: ComparedCall) -> None:
    if "pages" in call.expected:  # under DCP many rows go to the reserved one, in no set order
        call.compare("pages", *(pages[RESERVED + 1 :] for pages in call.take("pages")))
    if rule := _RULES.get(operator):
        rule(call)


def _filled_records(call: ComparedCall) -> None:
    """A run fills the start of its slot's entry, and may leave anything in the rest."""
    slots, _, lengths = call.given["runs"].table
    for name in ("records.qkv", "records.steps"):
        actual, expected = (records[slots] for records in call.take(name))
        filled = torch.arange(expected.shape[1], device=lengths.device) < lengths[:, None]
        call.compare(name, actual[filled], expected[filled])


def _real_decodes(call: ComparedCall) -> None:
    """Padding rows share the reserved slot, and race for it."""
    real = call.given["slots"] != RESERVED
    call.compare("result", *(result[real] for result in call.take("result")))
    for name in ("window", "state"):
        call.compare(name, *(array[RESERVED + 1 :] for array in call.take(name)))


def _stored_keys(call: ComparedCall) -> None:
    """Many keys go to the reserved page. One whose largest value nearly fills its scale may take the next scale."""
    pages, expected = (each[RESERVED + 1 :] for each in call.take("cache.pages"))
    if "cache.scales" in call.expected:
        scales, expected_scales = (each[RESERVED + 1 :] for each in call.take("cache.scales"))
        ratios = (scales / expected_scales).where(scales != expected_scales, 1.0)
        largest = expected.float().abs().amax(dim=2, keepdim=True)
        at_an_edge = ((ratios == 2) & (largest == FP8_MAX)) | ((ratios == 0.5) & (largest == FP8_MAX / 2))
        call.compare("cache.scales", scales, scales.where(at_an_edge, expected_scales))
        pages = (pages.float() * ratios).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    call.compare("cache.pages", pages, expected)


def _chosen_positions(call: ComparedCall) -> None:
    """Either of two positions that nearly tie will do; but they must be in order, and packed with their own scores."""
    is_packed = "result.packed" in call.expected
    name = "result.selection.rows" if is_packed else "result.rows"
    rows, best = call.take(name)
    call.compare(name, rows, rows)  # which a repeated call must give again
    (differing,) = (rows != best).any(dim=1).nonzero(as_tuple=True)
    choices = {token: judge_choice(call.given, token, rows[token]) for token in differing.tolist()}
    loss = max((choice.loss for choice in choices.values()), default=0.0)
    call.compare("the chosen positions", torch.tensor([1 + loss]), torch.ones(1))
    if is_packed:
        packed, expected = call.take("result.packed")
        expected = expected.clone()
        for token, choice in choices.items():
            if choice.packed is not None:
                expected[token, : len(choice.packed)] = choice.packed
        call.compare("the packed positions", packed.int(), expected.int())
        call.compare("the packed scores", _value_of(packed), _value_of(expected))


def _chosen_experts(call: ComparedCall) -> None:
    """Experts come in any order, and either of two that nearly tie will do; but the weights must be their own."""
    logits, bias, rule = (call.given[name] for name in ("logits", "bias", "rule"))
    call.take("logits")
    (ids, best), (weights, _) = call.take("result.expert_ids"), call.take("result.weights")
    valid = ids.long().clamp(0, len(bias) - 1)
    sound = (valid == ids).all() & (valid.sort().values.diff() > 0).all()
    call.compare("the ids' range or distinctness", sound, torch.ones_like(sound))
    scores = logits.sigmoid() + bias
    call.compare("the chosen experts' scores", *(scores.gather(1, each).sort().values for each in (valid, best.long())))
    among = call.torch_version(logits.gather(1, valid), bias.new_zeros(rule.top_k), rule)
    call.compare("result.weights", weights.gather(1, among.expert_ids.long()), among.weights)
    if "result.order.bounds" in call.actual:
        order = SortedPairs(*(call.actual[f"result.order.{name}"] for name in SortedPairs._fields))
        call.compare("result.order", torch.tensor(_sorts(order, valid, call.given["held"])), torch.tensor(True))


def _sorts(order: SortedPairs, ids: Tensor, held: range) -> bool:
    local = ids.flatten() - held.start
    (pairs,) = ((local >= 0) & (local < len(held))).nonzero(as_tuple=True)
    rows, by_row = order.row_of_pair[pairs].long().sort()
    experts, tokens = local[pairs[by_row]], pairs[by_row] // ids.shape[1]
    counts = torch.bincount(experts + 1, minlength=len(held) + 1)
    return (
        torch.equal(rows, torch.arange(len(rows), device=rows.device))
        and bool((experts.diff() >= 0).all())
        and torch.equal(order.bounds.long(), counts.cumsum(0))
        and torch.equal(order.token_of_row[: len(rows)].long(), tokens)
    )


def _winning_values(call: ComparedCall) -> None:
    """Another token may win a near tie, or lie at the edge of top-p; but its score must be its own."""
    draw, (packed, best) = call.torch_version, call.take("result")
    scores, first_id, noise, limits = (call.given[name] for name in ("scores", "first_id", "noise", "limits"))
    rivals = [best] + [
        draw(scores, first_id, noise, limits._replace(top_p=(limits.top_p + slack).clamp(max=1.0)))
        for slack in ((-_TOP_P_SLACK, _TOP_P_SLACK) if limits else ())
    ]
    values, rival_values = _value_of(packed), _value_of(torch.stack(rivals))
    nearest = (rival_values - values).abs().nan_to_num(math.inf).argmin(dim=0, keepdim=True)
    call.compare("the winning score", values[:, None], rival_values.gather(0, nearest).T)

    own = best.clone()
    for row, token_id in enumerate(unpack_argmax(packed[None], first_id - 1).tolist()):
        if 0 <= (column := token_id - first_id) < scores.shape[1]:
            row_noise = noise and noise._make(part[row : row + 1] for part in noise)
            own[row] = draw(scores[row : row + 1, column : column + 1], token_id, row_noise)[0]
        elif packed[row] != best[row]:
            own[row] = 0 if packed[row] == FAILED_ARGMAX else FAILED_ARGMAX
    call.compare("the drawn token's score", values[:, None], _value_of(own)[:, None])


def _winning_drafts(call: ComparedCall) -> None:
    """Another token may win a near tie; but its score must be its own."""
    packed, best = call.take("best")
    scores, previous, head, noise = (call.given[name] for name in ("scores", "previous", "head", "noise"))
    call.compare("the winning score", _value_of(packed)[:, None], _value_of(best)[:, None])
    own = torch.full_like(packed, NO_ARGMAX)
    for row, column in enumerate((draft_tokens(packed[None]) - head.first_id).tolist()):
        rows, columns = slice(row, row + 1), slice(column, column + 1)
        one_token = MarkovHead(head.embeddings, head.unembeddings[columns], head.first_id + column)
        row_noise = noise and noise._make(part[rows] for part in noise)
        call.torch_version(scores[rows, columns], previous[:, rows], one_token, row_noise, own[rows])
    call.compare("the drawn token's score", _value_of(packed)[:, None], _value_of(own)[:, None])


def _value_of(packed: Tensor) -> Tensor:
    """Returns the scores that `packed_argmax` has packed."""
    bits = (packed >> 32).int()
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).view(torch.float32)


_RULES = {
    "kda_decode": _real_decodes,
    "kda_verify": _filled_records,
    "indexer_store": _stored_keys,
    "indexer_prefill": _chosen_positions,
    "indexer_decode": _chosen_positions,
    "route": _chosen_experts,
    "draw": _winning_values,
    "markov_draw": _winning_drafts,
}
