"""A pending step is launched and not yet committed. Its work is queued, or its results are on their way back."""

import time
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from kimi_launch.workers.messages import LogprobTable
from kimi_launch.workers.runner.sampling.logprobs import Scores
from kimi_launch.workers.runner.slot_states import SpecDecodeMetadata
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Proposals
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput


class Stopwatch:
    """The stopwatch times the device's work between marks, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self.mark()

    def mark(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        """Returns the seconds from each mark to the next. The device must have passed them all."""
        if self._on_gpu:
            return [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._events)]
        return [end - start for start, end in pairwise(self._times)]


@dataclass(slots=True)
class ForwardState:
    """A step keeps this from its forward pass until it has sampled."""

    plan: SchedulerOutput  # as it ran: a verifying graph takes plain decodes as runs
    logits: Tensor | None  # of the plan's `sampled_rows`, if it has any
    spec: SpecDecodeMetadata | None
    drawn: Tensor | None = None  # the tokens that a graph has drawn from those logits


@dataclass(slots=True)
class PendingStep:
    """A pending step has been started, and not yet finished."""

    plan: SchedulerOutput
    transfers: dict[int, bool] = field(default_factory=dict)  # those that have ended, with whether they succeeded
    forward: ForwardState | None = None
    stopwatch: Stopwatch | None = None  # if the engine drafts
    nearly_done: torch.cuda.Event | None = None  # in a step with a prefill
    token_ids: Tensor | None = None
    logprobs: tuple[dict[int, int], Scores] | None = None  # the dict is `Sampler.num_top_logprobs`
    prompt_logprobs: list[tuple[int, Scores]] = field(default_factory=list)  # each with its slot
    num_kept: Tensor | None = None
    proposals: Proposals | None = None
    _arrived: torch.cuda.Event | None = None

    def fetch(self) -> None:
        """Queues a GPU's copies to the host now. If asked for later, they would wait behind the next step too."""
        if self.token_ids is not None:
            self.token_ids = _to_host(self.token_ids)
        if self.logprobs:
            self.logprobs = self.logprobs[0], Scores(*map(_to_host, self.logprobs[1]))
        self.prompt_logprobs = [(slot, Scores(*map(_to_host, scores))) for slot, scores in self.prompt_logprobs]
        if self.num_kept is not None:
            self.num_kept = _to_host(self.num_kept)
        if self.proposals:
            self.proposals = Proposals(self.proposals.slots, _to_host(self.proposals.values))
        self._arrived = torch.cuda.current_stream().record_event()

    @property
    def is_done(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def read(self) -> ModelRunnerOutput:
        """Waits for the copies, and returns the results as Python values."""
        if self._arrived:
            self._arrived.synchronize()
        output = ModelRunnerOutput([] if self.token_ids is None else self.token_ids.tolist())
        if self.logprobs:
            asking, scores = self.logprobs
            output.logprobs = dict(zip(asking, scores.read(list(asking.values())), strict=True))
        for slot, scores in self.prompt_logprobs:
            table = scores.read_table()
            output.prompt_logprobs.setdefault(slot, LogprobTable(table.alternatives)).extend(table)
        if self.num_kept is not None:
            output.num_kept = self.num_kept.tolist()
        if self.proposals:
            output.drafts, output.draft_lengths = self.proposals.read()
        if self.stopwatch:
            output.target_s, output.drafter_s = self.stopwatch.laps()
        return output


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
