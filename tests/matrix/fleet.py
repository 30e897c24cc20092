"""A prefill and a decode instance behind the real router, which now and then moves their requests."""

import asyncio
import itertools
import time
from contextlib import contextmanager
from dataclasses import replace

from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from tests.support.workers.engines import merge_outputs
from tests.support.workers.ranks import DEADLINE_S, running_sides

PREFILL, DECODE = 0, 1
OFF_PREFILL, OFF_DECODE, BACK_TO_DECODE = MOVES = "off prefill", "off decode", "back to decode"


class Listener:
    def __init__(self, request_id):
        self.request_id, self.outputs, self.error = request_id, [], None

    def add(self, output):
        self.outputs.append(replace(output, request_id=self.request_id))  # A resumed request has a new one.
        return True

    def fail(self, error):
        self.error = error

    @property
    def has_ended(self):
        assert self.error is None, self.error
        return bool(self.outputs and self.outputs[-1].finish_reason)


class Fleet:
    """It takes requests as `Ranks` does, except that the router chooses their replicas."""

    def __init__(self, deployment, sides, runner, chance):
        self._sides, self._runner, self._chance = sides, runner, chance
        self._instances, self._block_size = deployment.instances, deployment.settings.tokens_per_block
        channels = [channel for side in sides for channel in side.channels]
        self.router = Router.of(deployment.recipe, self._instances, lambda at, sent: channels[at].commands.put(sent))
        self.router.instances[DECODE].sources.add(PREFILL)
        self._listeners, self._aborts = {}, {}  # by request id
        self._moves_inside_answers = itertools.cycle([BACK_TO_DECODE, OFF_DECODE, None])
        self.resumed_inside_answers = self.resumed_by_handovers = 0

    @property
    def load(self):
        """Returns the decode side's busiest replica's."""
        return max(self.router.instances[DECODE].replicas, key=lambda replica: replica.served).stats

    @property
    def transport(self):
        return self._sides[DECODE].transport

    def take_statuses(self):
        return [status for side in self._sides for status in side.take_statuses()]

    def complete(self, requests, replica_of):
        self.submit(requests, replica_of)
        return self.collect(requests)

    def submit(self, requests, replica_of):
        async def submit_all():
            for request in requests:
                hashes = hash_prompt(request.prompt, self._block_size, request.cache_salt, request.images)
                listener = self._listeners[request.id] = Listener(request.id)
                self._aborts[request.id] = self.router.submit(replace(request, block_hashes=hashes), listener)

        self._runner.run(submit_all())

    def collect(self, requests, cancel_once_begun=None):
        listeners = [self._listeners[request.id] for request in requests]
        self._runner.run(self._serve(listeners, cancel_once_begun))
        return [merge_outputs(each.outputs)[each.request_id] for each in listeners]

    def settle(self):
        """Waits until every handover has ended, and no replica holds a page for any request."""

        async def until_free():
            replicas = self.router.replicas
            while any(each.exports or each.imports or each.carried_by or each.stats.used_pages for each in replicas):
                await self._deliver_a_report()

        self._runner.run(until_free())

    async def _serve(self, listeners, cancelled_id):
        """One move may come at any moment. Another waits for an answer to begin, so that few trials have none there."""
        reports_until_cancel, reports_until_move = self._chance.randint(1, 12), self._chance.randint(1, 30)
        move_inside_answer = next(self._moves_inside_answers)
        while not all(each.has_ended for each in listeners):
            await self._deliver_a_report()
            reports_until_cancel -= 1
            reports_until_move -= 1
            if cancelled_id is not None and not reports_until_cancel:
                self._aborts[cancelled_id]()
            if not reports_until_move:
                self._move_requests(self._chance.choice(MOVES))
            elif move_inside_answer and any(routed.output_ids for routed in self._attempts()):
                self._move_requests(move_inside_answer)
                move_inside_answer = None
        if cancelled_id is not None:
            self._aborts[cancelled_id]()

    def _move_requests(self, kind):
        """An instance gives up its requests, as at the end of a drain. They resume on the other, or back on it."""
        router, instance, before = self.router, PREFILL if kind == OFF_PREFILL else DECODE, self._attempts()
        router.instances[PREFILL].takes_requests = kind != BACK_TO_DECODE
        router.evacuate(instance, "it is draining", failed=False)
        router.instances[PREFILL].takes_requests = True
        router.open(instance)
        moved = [
            routed for routed, attempt in self._attempts().items() if routed.output_ids and before[routed] != attempt
        ]
        self.resumed_inside_answers += len(moved)
        self.resumed_by_handovers += sum(routed.prefilled_on is not None for routed in moved)

    def _attempts(self):
        return {routed: routed.id for replica in self.router.replicas for routed in replica.requests.values()}

    async def _deliver_a_report(self):
        deadline = time.monotonic() + DEADLINE_S
        while time.monotonic() < deadline:
            await asyncio.sleep(0)  # The router sends at the next turn of the loop.
            for index in self._chance.sample([PREFILL, DECODE], 2):
                if found := self._sides[index].poll(0):
                    self.router.deliver(self._instances[index].first_replica + found[0], found[1])
                    return
            await asyncio.sleep(0.002)
        raise AssertionError(f"no report for {DEADLINE_S} s; the replicas are {self.router.replicas}")


@contextmanager
def running_fleet(deployment, chance):
    with running_sides(deployment.prefill_settings, deployment.settings) as sides, asyncio.Runner() as runner:
        yield (fleet := Fleet(deployment, sides, runner, chance))
        fleet.settle()
