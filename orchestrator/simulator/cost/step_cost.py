"""This is what the simulated ranks ask of a cost model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from kimi_launch.workers.step import KVLoad, KVTransfer, SchedulerOutput


class Cost(NamedTuple):
    """A cost is the time of work that all ranks do together. The slowest rank sets it."""

    device_s: float
    parts: Mapping[str, float]  # These add up to `device_s`, under the names that a report shows.
    prepare_s: float = 0.0  # The host needs this before the device can begin.
    launch_s: float = 0.0  # The host then queues kernels for this long, and the work cannot end any sooner.


class StepCosts(Protocol):
    """These give the time of each part of a step in one stage, in seconds."""

    def step(self, plans: Sequence[SchedulerOutput]) -> Cost:
        """Prices the cache's copies, the model, sampling and replay, given every replica's agreed plan."""

    def draft(self, contexts: Sequence[int]) -> Cost:
        """Prices one replica's run of the draft model, given the length of each request that it drafts for."""

    def host_s(self, plan: SchedulerOutput) -> float:
        """Returns a leader's time to schedule a step, agree on it with the other ranks, commit it and report it."""

    @property
    def message_s(self) -> float:
        """Returns the time in which a plan or a report goes from one stage's host to another's."""

    def transfer_s(self, transfer: KVTransfer) -> float: ...

    def load_s(self, load: KVLoad) -> float:
        """Returns the time in which a decode replica's ranks read a load from the prefill side."""

    def request_s(self, prompt_tokens: int) -> float:
        """Returns the time from a client's sending a prompt to a leader's having it."""
