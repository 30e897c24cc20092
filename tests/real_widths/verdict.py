"""Has the FP64 model judge the answers, and shows that it rejects them for a model with one wrong matrix."""

import math
import sys
from collections import Counter
from types import SimpleNamespace

import torch

from tests.matrix.judge import CLOSE_CALL, TOLERANCE, Judge
from tests.real_widths.serving import MAX_SEQ_LEN
from tests.support.reference import Reference

# The BF16 tolerance follows from the format, and not from any run. On its way through two layers a value is rounded
# about 36 times. Triton's interpreter cuts bits off where a GPU rounds, so each error is spread evenly up to 2^-7 of
# the value. Independent errors add in squares, and the logits have a spread of 1. Four deviations make 0.11.
_BF16_DEVIATION = math.sqrt(36 / 3) * 2**-7
TOLERANCES = {"bfloat16": 4 * _BF16_DEVIATION, "float32": TOLERANCE}
# The router lies three quarters of the way along, and its sigmoid has a slope of about a fifth. Two scores that are
# nearer than this may therefore change places, at about two deviations of their difference.
CLOSE_CALLS = {"bfloat16": _BF16_DEVIATION / 2, "float32": CLOSE_CALL}

SLAB_ROWS = 96

# Each makes the judge's copy of one matrix wrong, in a way in which a kernel or the loader might misread it.
FAULTS = {
    "one expert's nibbles in the wrong order": (
        "model.layers.1.block_sparse_moe.experts.0.w2.weight_packed",
        lambda packed: packed << 4 | packed >> 4,
    ),
    "the KDA keys' convolution back to front": ("model.layers.0.self_attn.k_conv1d.weight", lambda taps: taps.flip(-1)),
    "the two ranks' MLA queries exchanged": (
        "model.layers.1.self_attn.q_b_proj.weight",
        lambda rows: rows.roll(len(rows) // 2, 0),
    ),
}


class SlabReference(Reference):
    """Widens a matrix a slab at a time, since the largest would take 1.9 GB in FP64."""

    def linear(self, name, x):
        if (matrix := self.tensors.get(f"{name}.weight")) is None:
            return super().linear(name, x)
        return torch.cat([x @ slab.double().T for slab in matrix.split(SLAB_ROWS)], dim=-1)


class TwoLayerJudge(Judge):
    """Only the last layer has a router, so a close call leaves its own position in doubt, and no later one."""

    def __init__(self, folder, reference, dtype):
        settings = SimpleNamespace(fp8_cache=False, fp8_activations=False, max_seq_len=MAX_SEQ_LEN)
        super().__init__(folder, reference, settings)
        self.tolerance, self._close_call = TOLERANCES[dtype], CLOSE_CALLS[dtype]
        self.errors = []  # of each judged position's worst log-probability

    def sure_positions(self):
        return (self.reference.router_margins > self._close_call).nonzero().flatten().tolist()

    def _check_scores(self, scores, expected, token_id, sampling):
        scored = [(token_id, scores.chosen), *scores.top]
        self.errors.append(max(abs(score - float(expected[each])) for each, score in scored))
        super()._check_scores(scores, expected, token_id, sampling)


def judge_answers(folder, answers, dtype):
    """Returns a summary. Raises `AssertionError` at a wrong answer, or if too little could be judged."""
    judge, decoded, tally = TwoLayerJudge(folder, SlabReference(folder), dtype), 0, Counter()
    for request, output in answers:
        print(f"judging a prompt of {len(request.prompt)} tokens and its answer", file=sys.stderr)
        tally += judge.check(request, output)
        decoded += sum(position >= len(request.prompt) for position in judge.sure_positions())
    positions = sum(len(request.prompt) + len(output.token_ids) - 1 for request, output in answers)
    prefilled = len(judge.errors) - decoded
    assert min(prefilled, decoded) > 0, "the router's close calls left no prefill or no decode to judge"
    return (
        f"{prefilled} prefilled and {decoded} decoded positions agree, with {tally['tokens checked']} generated "
        f"tokens; {positions - len(judge.errors)} were left out for a router's close call\n"
        f"the worst error in a log-probability is {max(judge.errors):.2g}, and the tolerance {judge.tolerance:.2g}"
    )


def reject_faults(folder, answer, dtype):
    """Yields a line for each planted fault. Raises `AssertionError` if the judge lets one pass."""
    for fault, (name, spoil) in FAULTS.items():
        reference = SlabReference(folder)
        reference.tensors[name] = spoil(reference.tensors[name])
        judge = TwoLayerJudge(folder, reference, dtype)
        try:
            judge.check(*answer)
        except AssertionError:
            yield f"with {fault}, the judge rejects an error of {judge.errors[-1]:.2g}"
        else:
            raise AssertionError(f"with {fault}, the judge still accepts the answer")
