"""The router balances requests over the data-parallel replicas, and hands each output to its request's listener."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.workers.messages import EngineCoreInput, EngineCoreOutputs, Request, SchedulerStats

_IDS_AT_ONCE = 2**19  # are encoded in one turn of the loop, in a few milliseconds


@dataclass
class Replica:
    """This is the controller's view of one replica: an attention-TP group of ranks, with its own scheduler."""

    listeners: dict[int, OutputListener] = field(default_factory=dict)  # in flight, by request id
    resets: deque[asyncio.Future[Unavailable | None]] = field(default_factory=deque)  # unconfirmed, oldest first
    unsent: EngineCoreInput = field(default_factory=EngineCoreInput)
    stats: SchedulerStats = field(default_factory=SchedulerStats)
    earlier_stats: list[SchedulerStats] = field(default_factory=list)  # the last ones before each restart
    served: int = 0  # requests that reached their end
    awaited_since: float | None = None  # None while it owes no outputs

    def total(self, counter: str) -> int:
        """Returns one of the counters of `SchedulerStats`, summed over all restarts."""
        return sum(getattr(stats, counter) for stats in (*self.earlier_stats, self.stats))

    def end_reset(self, failure: Unavailable | None = None) -> None:
        """Wakes whoever waits for the oldest reset of the prefix cache, unless they have left."""
        if self.resets and not (reset := self.resets.popleft()).cancelled():
            reset.set_result(failure)


class Router:
    """The router sends each request to one replica, and aborts it there if its listener leaves early."""

    def __init__(self, send: Callable[[int, EngineCoreInput], None], policy: RoutingPolicy | None = None) -> None:
        """Without a policy there is one replica."""
        self.replicas = [Replica() for _ in range(policy.num_replicas if policy else 1)]
        self._policy = policy
        self._send = send
        self._flush_due = False

    @property
    def in_flight(self) -> int:
        return sum(len(replica.listeners) for replica in self.replicas)

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        index = self._policy.choose(request, asyncio.get_running_loop().time()) if self._policy else 0
        replica = self.replicas[index]
        replica.listeners[request.id] = listener
        replica.unsent.new_requests.append(request)
        self._flush_soon()
        return partial(self._abort, index, request.id)

    async def reset_prefix_cache(self) -> None:
        """Has every replica reset its prefix cache, and waits until each has confirmed it."""
        resets = [asyncio.get_running_loop().create_future() for _ in self.replicas]
        for index, replica in enumerate(self.replicas):
            replica.resets.append(resets[index])
            if replica.awaited_since is None:
                replica.awaited_since = time.monotonic()
            self._send(index, EngineCoreInput(reset_prefix_cache=True))
        for failure in await asyncio.gather(*resets):
            if failure:
                raise failure

    def deliver(self, index: int, engine_outputs: EngineCoreOutputs) -> None:
        replica = self.replicas[index]
        replica.stats = engine_outputs.scheduler_stats
        if self._policy:
            self._policy.note_outputs(index, engine_outputs)
        for output in engine_outputs.outputs:
            if (listener := replica.listeners.get(output.request_id)) is None:
                continue  # It was aborted while this was under way.
            wants_more = listener.add(output)
            if output.finish_reason is not None:
                self._forget(index, output.request_id)
                replica.served += 1
            elif not wants_more:
                self._abort(index, output.request_id)
        if engine_outputs.prefix_cache_reset:
            replica.end_reset()
        # A request that is still unsent is owed nothing yet, and may never be sent.
        owed = len(replica.listeners) > len(replica.unsent.new_requests) or replica.resets
        replica.awaited_since = time.monotonic() if owed else None

    def fail_all(self, reason: str) -> None:
        for index, replica in enumerate(self.replicas):
            for request_id, listener in list(replica.listeners.items()):
                listener.fail(Unavailable(reason))
                self._abort(index, request_id)
            while replica.resets:
                replica.end_reset(Unavailable(reason))

    def note_restart(self) -> None:
        """Forgets the replicas' caches and statistics once the ranks have ended, and keeps their totals."""
        if self._policy:
            self._policy.note_restart()
        for replica in self.replicas:
            replica.earlier_stats.append(replica.stats)
            replica.stats, replica.awaited_since = SchedulerStats(), None

    def stop_replicas(self) -> None:
        for index in range(len(self.replicas)):
            self._send(index, EngineCoreInput(stop=True))

    def silence_s(self) -> float:
        """Returns the longest that a replica has owed outputs. A client that gives up does not reset it."""
        now = time.monotonic()
        waits = (now - replica.awaited_since for replica in self.replicas if replica.awaited_since is not None)
        return max(waits, default=0.0)

    def _forget(self, index: int, request_id: int) -> None:
        del self.replicas[index].listeners[request_id]
        if self._policy:
            self._policy.note_ended(index, request_id)

    def _abort(self, index: int, request_id: int) -> None:
        if request_id not in self.replicas[index].listeners:
            return
        self._forget(index, request_id)
        unsent = self.replicas[index].unsent
        if any(request.id == request_id for request in unsent.new_requests):
            unsent.new_requests[:] = [request for request in unsent.new_requests if request.id != request_id]
        else:
            unsent.aborted_ids.append(request_id)
            self._flush_soon()

    def _flush_soon(self) -> None:
        """Sends at the next turn of the loop, so that requests that arrive together can share their first step."""
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        room = _IDS_AT_ONCE
        for index, replica in enumerate(self.replicas):  # each gets one, empty or not: see `EngineCoreInput`
            inputs = replica.unsent
            for count, request in enumerate(requests := inputs.new_requests):
                if not count or request.prompt is not requests[count - 1].prompt:  # A prompt's choices go as one.
                    if room <= 0:
                        break
                    room -= _num_ids(request)
            else:
                count = len(requests)
            replica.unsent = EngineCoreInput(inputs.new_requests[count:])
            del inputs.new_requests[count:]
            if replica.unsent.new_requests:
                self._flush_soon()
            if inputs.new_requests and replica.awaited_since is None:
                replica.awaited_since = time.monotonic()
            self._send(index, inputs)


def _num_ids(request: Request) -> int:
    return len(request.prompt) + len(request.sampling.logit_bias) + len(request.stop_ids)
