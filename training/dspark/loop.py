"""The training loop distils the target's greedy choices into the drafter."""

import random
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from training.batch import IGNORED
from training.dspark.model import MARKOV_IN, MARKOV_OUT, Drafts, TrainableDSpark
from training.dspark.traces import Trace
from training.loop import DECAY_SHARE, REPORT_STEPS, WARM_UP_STEPS
from training.optimiser import Optimiser

SEQUENCES = 8  # a step
ANCHORS = 16  # a sequence
LEAST_WEIGHT = 0.1  # of a row, so that late rows learn before the early ones are right


def distil(drafter: TrainableDSpark, traces: Sequence[Trace], steps: int, seed: int) -> Iterator[str]:
    """Yields a line of progress now and then, between steps."""
    rng, losses = random.Random(f"drafter {seed}"), []
    optimiser = Optimiser(drafter.parameters, drafter.dtype, tables=(MARKOV_IN, MARKOV_OUT))
    draws = _draws(traces, rng)
    for step in range(steps):
        chosen, anchors = zip(*(next(draws) for _ in range(SEQUENCES)), strict=True)
        loss = _loss(drafter.forward(chosen, anchors))
        torch.autograd.backward(loss)
        optimiser.step(min(1.0, (step + 1) / WARM_UP_STEPS, (1 - step / steps) / DECAY_SHARE), {})
        losses.append(loss.item())
        if len(losses) == REPORT_STEPS or step + 1 == steps:
            yield f"step {step + 1}/{steps}  loss {sum(losses) / len(losses):.4f}"
            losses.clear()


def _draws(traces: Sequence[Trace], rng: random.Random) -> Iterator[tuple[Trace, Tensor]]:
    """Yields epoch after epoch, each of which takes an anchor about once."""
    while True:
        epoch = []
        for trace in traces:
            anchors = trace.anchors.tolist()
            rng.shuffle(anchors)
            for group in range(max(1, round(len(anchors) / ANCHORS)) if anchors else 0):
                epoch.append((trace, [anchors[(group * ANCHORS + at) % len(anchors)] for at in range(ANCHORS)]))
        rng.shuffle(epoch)
        yield from ((trace, torch.tensor(anchors)) for trace, anchors in epoch)


def _loss(drafts: Drafts) -> Tensor:
    """A draft is worth nothing after a refused one, so a row counts by the chance that its predecessors pass."""
    losses = F.cross_entropy(drafts.logits.flatten(0, 1), drafts.wanted.flatten(), reduction="none")
    losses = losses.view_as(drafts.wanted)
    reached = (losses - losses.cumsum(1)).detach().exp()
    weights = (reached + LEAST_WEIGHT) * (drafts.wanted != IGNORED)
    return (losses * weights).sum() / weights.sum()
