"""A step's results on their way from the device to the host."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kimi_launch.workers.runner.sampling.logprobs import Scores
from kimi_launch.workers.step import ModelRunnerOutput


@dataclass
class StepResults:
    token_ids: Tensor | None = None
    logprobs: tuple[dict[int, int], Scores] | None = None  # with the rows that asked, and their alternatives
    prompt_logprobs: list[tuple[int, int, Scores]] = field(default_factory=list)  # slot, alternatives and a piece
    _arrived: torch.cuda.Event | None = None

    def fetch(self) -> None:
        """Queue the copies to the host now. Asked for later, they would wait behind the next step too."""
        if self.token_ids is not None and self.token_ids.is_cuda:
            self.token_ids = self.token_ids.to("cpu", non_blocking=True)
            if self.logprobs:
                asking, scores = self.logprobs
                self.logprobs = asking, Scores(*(part.to("cpu", non_blocking=True) for part in scores))
            self._arrived = torch.cuda.current_stream().record_event()

    def read(self) -> ModelRunnerOutput:
        if self._arrived:
            self._arrived.synchronize()
        sampled = ModelRunnerOutput([] if self.token_ids is None else self.token_ids.tolist())
        if self.logprobs:
            asking, scores = self.logprobs
            sampled.logprobs = dict(zip(asking, scores.read(list(asking.values())), strict=True))
        for slot, alternatives, scores in self.prompt_logprobs:
            sampled.prompt_logprobs.setdefault(slot, []).extend(scores.read([alternatives] * len(scores.chosen)))
        return sampled
