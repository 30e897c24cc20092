"""An instance starts, fails and restarts here with the same calls to the router as in `controller/instance.py`."""

import asyncio
import math

from kimi_launch.orchestrator.cluster import encoding
from kimi_launch.orchestrator.simulator.replica import Rendezvous
from kimi_launch.workers.messages import EngineCoreInput
from tests.chaos.ranks import Ranks, now

STEP_TIMEOUT_S, WATCH_S = 5.0, 0.05
OFFLOAD_TIMEOUT_S = 2.0


class Instance:
    def __init__(self, fleet, index, side):
        self.fleet, self.index, self.side = fleet, index, side
        self.router, self.link, self.random, self.seen = (
            fleet.router,
            fleet.router.instances[index],
            fleet.random,
            fleet.seen,
        )
        self.state, self.replicas, self.noticed_at = "starting", [], math.inf
        self.hosts, self.host_indexes = {}, {}  # by replica
        self.router.evacuate(index, "the ranks are still starting", failed=True)

    @property
    def is_sound(self):
        return self.state == "serving" and not any(ranks.hangs for ranks in self.replicas)

    async def run(self):
        while True:
            await asyncio.sleep(self.random.uniform(0.1, 2))
            self.start()
            try:
                await self.until(lambda: self.state == "draining", math.inf)
                await self.drain()
            except ChildProcessError as failure:
                self.evacuate(str(failure), failed=True)
            for ranks in self.replicas:
                ranks.is_connected = False
            self.state = "restarting"
            await asyncio.sleep(self.random.uniform(0, 0.3))
            self.end()

    def kill_a_rank(self):
        """The others run on until they need it. If it is not a leader, the leader's host index survives."""
        ranks = self.random.choice(self.replicas)
        ranks.stall(math.inf)
        ranks.is_alive &= self.random.random() < 0.7
        self.noticed_at = min(self.noticed_at, now() + self.random.uniform(0, 0.3))
        self.seen["kills"] += 1
        self.seen["kills in a handover"] += any(each.imports or each.exports for each in self.link.replicas)

    def begin_restart(self):
        self.router.close(self.index, "it is being restarted on request")
        self.state = "draining"
        self.seen["planned restarts"] += 1

    def deliver(self, dp_rank, payload):
        self.router.deliver(self.link.replicas[dp_rank].index, encoding.decode_outputs(payload))

    def send(self, dp_rank, inputs):
        if self.replicas and self.replicas[dp_rank].is_connected:
            self.replicas[dp_rank].put(inputs)

    def start(self):
        rendezvous = Rendezvous(len(self.link.replicas))
        self.replicas = [
            Ranks(self, dp_rank, rendezvous, self.hosts.get(dp_rank), self.host_indexes.get(dp_rank))
            for dp_rank in range(len(self.link.replicas))
        ]
        self.state, self.noticed_at = "serving", math.inf
        self.fleet.connect_sides(self)
        self.router.open(self.index)
        self.fleet.opened_at = now()

    async def drain(self):
        await self.until(lambda: not self.link.in_flight, self.fleet.deployment.drain_timeout_s)
        self.evacuate("it is being restarted on request", failed=False)
        if self.side.settings.host_cache_size:
            self.link.broadcast(EngineCoreInput(offload_cache=True))
            replicas = self.link.replicas
            await self.until(
                lambda: not any(each.stats.used_bytes + each.stats.cached_bytes for each in replicas), OFFLOAD_TIMEOUT_S
            )
        self.link.broadcast(EngineCoreInput(stop=True))

    def evacuate(self, reason, *, failed):
        self.fleet.note_evacuation(self, failed=failed)
        self.router.evacuate(self.index, reason, failed=failed)

    def end(self):
        keeps_holders = self.side.settings.host_cache_size and self.random.random() < 0.9
        for dp_rank, ranks in enumerate(self.replicas):
            self.host_indexes[dp_rank] = ranks.take_host_index() if keeps_holders else None
            self.hosts[dp_rank] = ranks.end()
            self.fleet.count(ranks.scheduler.stats)
        self.replicas = []
        self.router.note_ended(self.index)

    async def until(self, condition, timeout_s):
        """Waits, and raises if a rank's death or a hang is noticed meanwhile."""
        deadline = now() + timeout_s
        while not condition() and now() < deadline:
            await asyncio.sleep(WATCH_S)
            if now() >= self.noticed_at:
                raise ChildProcessError("a rank died")
            if self.link.silence_s() > STEP_TIMEOUT_S:
                assert any(ranks.hangs for ranks in self.replicas), f"a false hang of instance {self.index}"
                self.seen["hangs noticed"] += 1
                self.evacuate("no step has finished", failed=True)
                await asyncio.sleep(self.random.uniform(0, 0.5))  # The stacks are saved.
                raise ChildProcessError("no step has finished")
            for ranks, replica in zip(self.replicas, self.link.replicas, strict=True):
                ignored = [each for each, sent_at in ranks.unread.items() if now() - sent_at > STEP_TIMEOUT_S + 1]
                assert not any(each in replica.carried_by for each in ignored), f"a missed hang of {self.index}"
