"""The router balances requests over the replicas of all instances, and hands each output to its request's listener.

It keeps each request's tokens, so that when an instance fails, its requests can resume on another. Sampling is keyed
by position, so they go on with the answers that they would have had.
"""

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial

from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.controller.routing.handovers import Handovers
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy, routing_policy_for
from kimi_launch.orchestrator.controller.routing.replica import InstanceLink, Replica, RoutedRequest, Send
from kimi_launch.orchestrator.preflight.deployment_config import InstanceConfig
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.messages import NOT_FINITE_ERROR, EngineCoreOutputs, Request, RequestOutput

MAX_FAILURES = 2  # A request that so many failed instances had acknowledged may be what made them fail.


class Router:
    """The router sends each request to one replica, and aborts it there if its listener leaves early."""

    def __init__(
        self,
        send: Send,
        policy: RoutingPolicy | None = None,
        *,
        prefill_policy: RoutingPolicy | None = None,
        min_remote_tokens: int = 0,
        resume_timeout_s: float | None = None,
    ) -> None:
        """Without a policy there is one replica. Without a timeout, no request resumes or waits for an instance."""
        self.instances: list[InstanceLink] = []
        self.replicas: list[Replica] = []
        self.num_resumed = 0
        self._prefill_replicas = self._add_role(prefill_policy, send) if prefill_policy else []
        self._decode_replicas = self._add_role(policy, send)
        self.handovers = (
            Handovers(prefill_policy, self._prefill_replicas, min_remote_tokens) if prefill_policy else None
        )
        self._resume_timeout_s = resume_timeout_s
        self._waiting: dict[RoutedRequest, asyncio.TimerHandle] = {}  # for any instance to take requests
        self._outage = ""  # why the last instance stopped taking them
        # A replica may still report on a request's earlier attempt, so each later one has an id of its own.
        self._later_ids = itertools.count(-1, -1)

    @classmethod
    def of(cls, recipe: Recipe, instances: Sequence[InstanceConfig], send: Send) -> "Router":
        def policy_of(instance: InstanceConfig) -> RoutingPolicy | None:
            return routing_policy_for(instance.settings, instance.budget.sizes.pages, instance.recipe.instances)

        supervision, disaggregation = recipe.supervision, recipe.disaggregation
        return cls(
            send,
            policy_of(instances[-1]),
            prefill_policy=policy_of(instances[0]) if disaggregation else None,
            min_remote_tokens=disaggregation.min_remote_tokens if disaggregation else 0,
            resume_timeout_s=supervision.resume_timeout_s if supervision.resume_requests else None,
        )

    @property
    def in_flight(self) -> int:
        return len(self._waiting) + sum(len(replica.requests) for replica in self.replicas)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    # Requests

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        self._dispatch(routed := RoutedRequest(request, listener), request)
        return partial(self._withdraw, routed)

    def deliver(self, index: int, report: EngineCoreOutputs) -> None:
        replica = self.replicas[index]
        replica.stats, requests = report.scheduler_stats, replica.requests
        replica.num_acknowledged = max(replica.num_acknowledged, report.num_inputs)
        if replica.policy:
            replica.policy.note_outputs(replica.place, report)
        if self.handovers:
            self.handovers.relay(replica, report)
        for output in report.outputs:
            if (routed := requests.get(output.request_id)) is None:
                continue  # It was aborted while this was under way.
            routed.output_ids.fromlist(output.token_ids)
            if output.prompt_logprobs:
                routed.num_prompt_scores += len(output.prompt_logprobs)
            wants_more = routed.listener.add(output)
            if output.finish_reason is not None:
                self._finish(routed, replica, output)
            elif not wants_more:
                self._withdraw(routed)
        if report.prefix_cache_reset:
            replica.end_reset()
        replica.awaited_since = asyncio.get_running_loop().time() if replica.owes_outputs else None

    async def reset_prefix_cache(self) -> None:
        """Has every replica reset its prefix cache, and waits until each that is up has confirmed it."""
        for instance in self.instances:
            instance.missed_reset = not instance.is_up
        resets = [reset for each in self.instances if each.is_up for reset in each.reset_prefix_cache()]
        for failure in await asyncio.gather(*resets):
            if failure:
                raise failure

    # Instances

    def open(self, index: int) -> None:
        """Gives requests to an instance whose leaders have connected, beginning with those that wait."""
        instance = self.instances[index]
        instance.is_up = instance.takes_requests = True
        if instance.missed_reset:
            instance.missed_reset = False
            instance.reset_prefix_cache()
        waiting, self._waiting = self._waiting, {}
        for routed, timeout in waiting.items():
            timeout.cancel()
            self._dispatch(routed)

    def close(self, index: int, reason: str) -> None:
        """Gives an instance no more requests. Those that it has go on."""
        self.instances[index].takes_requests, self._outage = False, reason

    def evacuate(self, index: int, reason: str, *, failed: bool) -> None:
        """Closes an instance, and resumes its requests elsewhere or fails them. One that has `failed` is down."""
        self.close(index, reason)
        instance, moved = self.instances[index], list[RoutedRequest]()
        instance.is_up &= not failed
        for replica in instance.replicas:
            exported = (each.decode.requests.get(request_id) for request_id, each in replica.exports.items())
            for routed in [*replica.requests.values(), *filter(None, exported)]:
                routed.num_failures += failed and replica.has_acknowledged(routed.id)
                may_resume = self._resume_timeout_s is not None or routed.replica is not replica
                self._withdraw(routed)
                if routed.num_failures >= MAX_FAILURES:
                    cause = "this request is not resumed again, since it was running in two instances that failed"
                    routed.listener.fail(Unavailable(f"{reason}; {cause}"))
                elif may_resume:
                    moved.append(routed)
                else:
                    routed.listener.fail(Unavailable(reason))
        self.num_resumed += len(moved)
        for routed in sorted(moved, key=lambda routed: routed.request.id):
            self._dispatch(routed)
        if failed:
            self._end_resets(instance, reason)

    def note_ended(self, index: int) -> None:
        """Forgets all of an instance, which has been evacuated, once its ranks have ended."""
        instance = self.instances[index]
        instance.is_up, instance.start = False, instance.start + 1
        instance.sources.clear()
        self._end_resets(instance, self._outage)
        for other in self.instances:
            other.sources.discard(index)
        for replica in instance.replicas:
            if self.handovers:
                self.handovers.note_restart(replica)
            replica.note_restart()

    def fail_all(self, reason: str) -> None:
        for routed in [*self._waiting, *(each for replica in self.replicas for each in replica.requests.values())]:
            self._fail(routed, reason)
        for instance in self.instances:
            self._end_resets(instance, reason)

    def _add_role(self, policy: RoutingPolicy | None, send: Send) -> list[Replica]:
        first, dp_size = len(self.replicas), policy.settings.parallel_config.dp_size if policy else 1
        for place in range(policy.num_replicas if policy else 1):
            if place % dp_size == 0:
                self.instances.append(InstanceLink(len(self.instances), send))
            self.replicas.append(Replica(first + place, self.instances[-1], policy, place))
            self.instances[-1].replicas.append(self.replicas[-1])
        return self.replicas[first:]

    def _dispatch(self, routed: RoutedRequest, first_attempt: Request | None = None) -> None:
        """Sends a request to a replica, or has it wait. While no decode instance serves, the prefill side decodes."""
        loop = asyncio.get_running_loop()
        candidates = _open_among(self._decode_replicas) or _open_among(self._prefill_replicas)
        if not candidates:
            if self._resume_timeout_s is None:
                routed.listener.fail(Unavailable(self._outage))
            else:
                self._waiting[routed] = loop.call_later(self._resume_timeout_s, self._give_up, routed)
            return
        request, replica = first_attempt or routed.as_resumed(next(self._later_ids)), candidates[0]
        if replica.policy:
            place = replica.policy.choose(request, loop.time(), [each.place for each in candidates])
            replica = self.replicas[replica.index - replica.place + place]
        routed.replica, routed.id, replica.requests[request.id] = replica, request.id, routed
        routed.prefilled_on = self.handovers.begin(request, replica) if self.handovers else None
        if routed.prefilled_on is None:
            replica.add(request)

    def _give_up(self, routed: RoutedRequest) -> None:
        waited = f"no instance has served for {self._resume_timeout_s:g} s (supervision.resume_timeout_s)"
        self._fail(routed, f"{waited}: {self._outage}")

    def _fail(self, routed: RoutedRequest, reason: str) -> None:
        self._withdraw(routed)
        routed.listener.fail(Unavailable(reason))

    def _finish(self, routed: RoutedRequest, replica: Replica, output: RequestOutput) -> None:
        self._forget(routed)
        replica.served += 1
        # A prefill replica samples nothing, and so cannot tell that it has cached a prefix which is not finite.
        if output.error == NOT_FINITE_ERROR and (source := routed.prefilled_on) and source.instance.is_up:
            source.instance.reset_prefix_cache()

    def _withdraw(self, routed: RoutedRequest) -> None:
        """Takes a request from wherever it is. It does nothing to one that has ended."""
        if timeout := self._waiting.pop(routed, None):
            timeout.cancel()
        if replica := routed.replica:
            was_sent = replica.abort(routed.id)
            self._forget(routed)
            if self.handovers and routed.id in replica.imports and not was_sent:
                self.handovers.release(replica, routed.id)

    @staticmethod
    def _forget(routed: RoutedRequest) -> None:
        if replica := routed.replica:
            del replica.requests[routed.id]
            replica.note_ended(routed.id)
            routed.replica = None

    @staticmethod
    def _end_resets(instance: InstanceLink, reason: str) -> None:
        """An unconfirmed reset is made up for after the restart."""
        for replica in instance.replicas:
            instance.missed_reset |= bool(replica.resets)
            while replica.resets:
                replica.end_reset(Unavailable(reason))


def _open_among(replicas: list[Replica]) -> list[Replica]:
    return [replica for replica in replicas if replica.instance.takes_requests]
