"""A trace is what the target makes of a dialogue. It is computed once, and the drafter reads it many times."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from training.batch import IGNORED, Batch, Example
from training.dspark.shape import BLOCK, TAPS
from training.model import TrainableK3

_PASS_TOKENS = 4096


@dataclass(frozen=True)
class Trace:
    tokens: Tensor  # [length]
    taps: Tensor  # [length, taps * hidden]
    choices: Tensor  # [length]: the target's greedy next token in the assistant's turns, and IGNORED elsewhere

    @property
    def anchors(self) -> Tensor:
        """Returns the positions of the tokens that the target samples and then goes on from."""
        spoken = self.choices != IGNORED
        return (spoken[:-1] & spoken[1:]).nonzero()[:, 0] + 1

    def continuations(self, anchors: Tensor) -> Tensor:
        """Returns the right drafts as [anchors, BLOCK], IGNORED after the turn or once the target has left the text."""
        tokens, choices = (
            F.pad(values, (0, BLOCK), value=IGNORED)[anchors[:, None] + torch.arange(BLOCK)]
            for values in (self.tokens, self.choices)
        )
        known = F.pad(choices[:, :-1] == tokens[:, 1:], (1, 0), value=True).cummin(1).values
        return choices.where(known, IGNORED)


def trace_all(target: TrainableK3, examples: Iterable[Example]) -> list[Trace]:
    """The traces come in no particular order."""
    traces: list[Trace] = []
    waiting: list[Example] = []
    for example in examples:
        if waiting and sum(other.padded_length for other in [*waiting, example]) > _PASS_TOKENS:
            traces += _trace(target, waiting)
            waiting = []
        waiting.append(example)
    return traces + _trace(target, waiting)


@torch.no_grad()
def _trace(target: TrainableK3, examples: Sequence[Example]) -> list[Trace]:
    batch = Batch.of(examples)
    forward, spoken = target.forward(batch), batch.targets != IGNORED
    choices = batch.targets.masked_scatter(spoken, target.logits(forward.hidden[spoken]).argmax(-1))
    taps = torch.cat([forward.taps[layer] for layer in TAPS], -1).to(target.dtype)
    columns = (values.split(batch.lengths) for values in (batch.tokens, taps, choices))
    return [Trace(*fields) for fields in zip(*columns, strict=True)]
