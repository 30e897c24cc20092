"""This module has the router's view of each replica, and sends the replicas of an instance their inputs together."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kimi_launch.orchestrator.backend import OutputListener, Unavailable
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.workers.messages import EngineCoreInput, Request, SchedulerStats, TokenIds

_IDS_AT_ONCE = 2**19  # are encoded in one turn of the loop, in a few milliseconds

Send = Callable[[int, EngineCoreInput], None]  # It takes a replica's number in the whole deployment.


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """This is a request in flight, with all that is needed to resume it on another replica."""

    request: Request
    listener: OutputListener
    output_ids: TokenIds = field(default_factory=TokenIds)  # that the listener has had
    num_prompt_scores: int = 0  # likewise
    num_failures: int = 0  # of instances that had acknowledged it
    replica: "Replica | None" = None  # None while it waits for an instance, and after its end
    id: int = 0  # on that replica
    prefilled_on: "Replica | None" = None

    def as_resumed(self, request_id: int) -> Request:
        """Returns the request that goes on where this one has got to."""
        return replace(
            self.request,
            id=request_id,
            output_ids=self.output_ids.tolist(),
            num_prompt_scores=self.num_prompt_scores,
            score_prompt=self.request.score_prompt and not self.output_ids,
        )


@dataclass(slots=True, eq=False)
class Handover:
    """A handover lasts from sending a request to its prefill replica until that replica may free its memory."""

    prefill: "Replica"
    decode: "Replica"
    unsent: Request | None  # The decode replica gets this with the first offer, and so holds nothing before.


@dataclass(eq=False)
class Replica:
    """This is the controller's view of one replica: an attention-TP group of ranks, with its own scheduler."""

    index: int  # in the whole deployment
    instance: "InstanceLink"
    policy: RoutingPolicy | None  # of its role
    place: int  # in that policy's numbering
    # All of these go by request id.
    requests: dict[int, RoutedRequest] = field(default_factory=dict)
    exports: dict[int, Handover] = field(default_factory=dict)
    imports: dict[int, Handover] = field(default_factory=dict)
    carried_by: dict[int, int] = field(default_factory=dict)  # the number of the input in which each was sent
    resets: deque[asyncio.Future[Unavailable | None]] = field(default_factory=deque)  # unconfirmed, oldest first
    unsent: EngineCoreInput = field(default_factory=EngineCoreInput)
    num_inputs: int = 0  # sent since its start
    last_awaited_input: int = 0  # the number of the last one that it must acknowledge
    num_acknowledged: int = 0
    stats: SchedulerStats = field(default_factory=SchedulerStats)
    earlier_stats: list[SchedulerStats] = field(default_factory=list)  # the last ones before each restart
    served: int = 0  # requests that reached their end here, or were handed over from here
    awaited_since: float | None = None  # None while it owes no outputs

    def total(self, counter: str) -> int:
        """Returns one of the counters of `SchedulerStats`, summed over all restarts."""
        return sum(getattr(stats, counter) for stats in (*self.earlier_stats, self.stats))

    @property
    def owes_outputs(self) -> bool:
        """A replica that is blocked waits for another, whose silence is watched instead."""
        is_blocked = self.stats.blocked and self.num_acknowledged >= self.last_awaited_input
        return bool(self.resets or (self.carried_by and not is_blocked))

    def has_acknowledged(self, request_id: int) -> bool:
        return request_id in self.carried_by and self.carried_by[request_id] <= self.num_acknowledged

    def add(self, request: Request) -> None:
        self.unsent.new_requests.append(request)
        self.instance.flush_soon()

    def abort(self, request_id: int) -> bool:
        """Returns whether the replica has been sent the request, and so will be told."""
        unsent, was_sent = self.unsent, request_id in self.carried_by
        if was_sent:
            unsent.aborted_ids.append(request_id)
            self.instance.flush_soon()
        else:
            unsent.new_requests[:] = [request for request in unsent.new_requests if request.id != request_id]
            unsent.kv_offers[:] = [offer for offer in unsent.kv_offers if offer.request_id != request_id]
        return was_sent

    def note_ended(self, request_id: int) -> None:
        if request_id not in self.imports:  # It has still to confirm the end of an import.
            self.carried_by.pop(request_id, None)
        if self.policy:
            self.policy.note_ended(self.place, request_id)

    def end_reset(self, failure: Unavailable | None = None) -> None:
        """Wakes whoever waits for the oldest reset of the prefix cache, unless they have left."""
        if self.resets and not (reset := self.resets.popleft()).cancelled():
            reset.set_result(failure)

    def note_restart(self) -> None:
        """Forgets its cache, its inputs and its statistics once its ranks have ended, and keeps its totals."""
        if self.policy:
            self.policy.note_restart(self.place)
        self.earlier_stats.append(self.stats)
        self.stats, self.unsent, self.awaited_since = SchedulerStats(), EngineCoreInput(), None
        self.num_inputs = self.last_awaited_input = self.num_acknowledged = 0
        self.carried_by.clear()

    def take_unsent(self, room: int) -> tuple[EngineCoreInput, int]:
        """Returns its next input, with about `room` token ids at most, and the room that is left."""
        inputs, requests = self.unsent, self.unsent.new_requests
        for count, request in enumerate(requests):
            if not count or request.prompt is not requests[count - 1].prompt:  # A prompt's choices go as one.
                if room <= 0:
                    break
                room -= len(request.prompt) + len(request.sampling.logit_bias) + len(request.stop_ids)
            room -= len(request.output_ids)
        else:
            count = len(requests)
        later = {request.id for request in requests[count:]}
        offers = inputs.kv_offers
        self.unsent = EngineCoreInput(requests[count:], kv_offers=[each for each in offers if each.request_id in later])
        offers[:] = [each for each in offers if each.request_id not in later]
        del requests[count:]
        return inputs, room


class InstanceLink:
    """This is the router's link to the replicas of one instance. Each gets an input whenever any does."""

    def __init__(self, index: int, send: Send) -> None:
        self.index = index
        self.replicas: list[Replica] = []
        self.is_up = True  # Its leaders are connected.
        self.takes_requests = True
        self.start = 0  # It counts the restarts.
        self.sources: set[int] = set()  # the prefill instances that it can load from
        self.missed_reset = False  # The prefix cache was reset while it was down, and its host tier may survive.
        self._send = send
        self._flush_due = False

    @property
    def in_flight(self) -> int:
        return sum(len(replica.requests) + len(replica.exports) for replica in self.replicas)

    @property
    def served(self) -> int:
        return sum(replica.served for replica in self.replicas)

    def silence_s(self) -> float:
        """Returns the longest that a replica has owed outputs. A client that gives up does not reset it."""
        now = asyncio.get_running_loop().time()
        waits = (now - replica.awaited_since for replica in self.replicas if replica.awaited_since is not None)
        return max(waits, default=0.0)

    def reset_prefix_cache(self) -> list[asyncio.Future[Unavailable | None]]:
        """Returns a future for each replica, which gives the reason if it does not confirm."""
        for replica in self.replicas:
            replica.resets.append(asyncio.get_running_loop().create_future())
        resets = [replica.resets[-1] for replica in self.replicas]
        self.broadcast(EngineCoreInput(reset_prefix_cache=True))
        return resets

    def broadcast(self, inputs: EngineCoreInput) -> None:
        for replica in self.replicas:
            self._send_to(replica, inputs)

    def flush_soon(self) -> None:
        """Sends at the next turn of the loop, so that requests that arrive together can share their first step."""
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due, room = False, _IDS_AT_ONCE
        for replica in self.replicas if self.is_up else ():
            inputs, room = replica.take_unsent(room)
            if replica.unsent.new_requests:
                self.flush_soon()
            self._send_to(replica, inputs)

    def _send_to(self, replica: Replica, inputs: EngineCoreInput) -> None:
        replica.num_inputs += 1
        replica.carried_by |= {request.id: replica.num_inputs for request in inputs.new_requests}
        if inputs.concerns_requests:
            replica.last_awaited_input = replica.num_inputs
        if replica.awaited_since is None and replica.owes_outputs:
            replica.awaited_since = asyncio.get_running_loop().time()
        self._send(replica.index, inputs)
