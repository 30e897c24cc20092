"""In the training loop a step's batch depends on the seed and the step alone, so a resumed run is the same run."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from training.batch import IGNORED, Batch
from training.data.conversations import TASKS, generate
from training.data.examples import Encoder
from training.model import TrainableK3
from training.optimiser import Optimiser

WARM_UP_STEPS = 40
DRILL_STEPS = 240  # over which the drills' share of a batch falls from most to little
DECAY_SHARE = 0.7  # of the steps, at the end, over which the learning rates fall to nothing
REPORT_STEPS = 100
_HELD_OUT_DIALOGUES = 32  # of each task, for the progress reports


class Training:
    def __init__(self, model: TrainableK3, encoder: Encoder, seed: int, steps: int) -> None:
        self.model, self.steps, self.step = model, steps, 0
        self._encoder, self._seed = encoder, seed
        self._optimiser = Optimiser(model.parameters, model.dtype)

    def run(self) -> Iterator[str]:
        """Yields a line of progress now and then, between steps."""
        started, losses = time.monotonic(), []
        while self.step < self.steps:
            losses.append(self._learn())
            if self.step % REPORT_STEPS == 0 or self.step == self.steps:
                minutes = (time.monotonic() - started) / 60
                yield f"step {self.step}/{self.steps}  {minutes:.1f} min  loss {sum(losses) / len(losses):.4f}"
                losses.clear()

    def _learn(self) -> float:
        drill_share = min(0.9, max(0.0, 2 * (1 - self.step / DRILL_STEPS)))
        abridged_share = min(0.85, 0.15 + 1.5 * (1 - self.step / self.steps))
        batch = self._encoder.batch(random.Random(f"train {self._seed} {self.step}"), drill_share, abridged_share)
        forward, trained = self.model.forward(batch), (batch.targets != IGNORED).nonzero()[:, 0]
        loss = F.cross_entropy(self.model.logits(forward.hidden.index_select(0, trained)), batch.targets[trained])
        loss.backward()
        pace = min(1.0, (self.step + 1) / WARM_UP_STEPS, (1 - self.step / self.steps) / DECAY_SHARE)
        self._optimiser.step(pace, forward.expert_loads)
        self.step += 1
        return loss.item()

    @torch.no_grad()
    def held_out_scores(self, count: int = _HELD_OUT_DIALOGUES) -> dict[str, float]:
        """Returns the share of each task's dialogues in which every assistant token is the likeliest one."""
        scores = {}
        for task in TASKS:
            rng = random.Random(f"progress {task}")
            batch = Batch.of([self._encoder.example(generate(rng, held_out=True, task=task)) for _ in range(count)])
            with torch.compiler.set_stance("force_eager"):  # these batches have other shapes
                hidden = self.model.forward(batch).hidden
            trained = batch.targets != IGNORED
            wrong = torch.zeros_like(trained)
            wrong[trained] = self.model.logits(hidden[trained]).argmax(-1) != batch.targets[trained]
            scores[task] = sum(not mistakes.any() for mistakes in wrong.split(batch.lengths)) / count
        return scores

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".partial")
        torch.save({"step": self.step, "model": self.model.parameters, "optimiser": self._optimiser.state()}, draft)
        draft.replace(path)

    @torch.no_grad()
    def resume(self, path: Path) -> None:
        state = torch.load(path)
        self.step = state["step"]
        for name, parameter in self.model.parameters.items():
            parameter.copy_(state["model"][name])
        self._optimiser.restore(state["optimiser"])
