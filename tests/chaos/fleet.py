"""One run: clients come and go at the real router while its instances are killed, stalled and restarted."""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from itertools import count
from random import Random

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.controller.routing.policy import routing_policy_for
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.orchestrator.utils.racing import race
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from kimi_launch.workers.messages import Request, SamplingParams, TokenIds
from tests.chaos.client import Client
from tests.chaos.draws import MAX_SEQ_LEN, draw_deployment
from tests.chaos.instance import Instance
from tests.chaos.leaks import assert_at_rest, assert_empty
from tests.chaos.ranks import client_key, now

NUM_EVENTS = 250
MAX_CLIENTS = 24
STUCK_S = 120


def run_seed(seed):
    """Returns the counts of what happened, and raises at the first broken rule."""
    return run_simulated(Fleet(seed).run())


class Fleet:
    def __init__(self, seed):
        self.random, self.seen = Random(seed), Counter()
        self.deployment = draw_deployment(self.random)
        *prefill, decode = [
            routing_policy_for(side.settings, side.sizes.pages, side.instances) for side in self.deployment.sides
        ]
        self.router = Router(
            self.send,
            decode,
            prefill_policy=prefill[0] if prefill else None,
            min_remote_tokens=self.deployment.min_remote_tokens,
            resume_timeout_s=self.deployment.resume_timeout_s,
        )
        sides = [side for side in self.deployment.sides for _ in range(side.instances)]
        self.instances = [Instance(self, index, side) for index, side in enumerate(sides)]
        self.clients, self.texts, self.ids, self.resets = {}, [[]], count(), []
        self.is_troubled, self.opened_at = True, 0.0

    async def run(self):
        try:
            await race(self.play(), *(instance.run() for instance in self.instances))
        finally:
            for ranks in (ranks for instance in self.instances for ranks in instance.replicas):
                ranks.end()
                self.count(ranks.scheduler.stats)
        self.seen.update(f"seeds with {trait}" for trait in self.deployment.traits())
        self.seen["resumptions"] += self.router.num_resumed
        self.seen["handovers"] += self.router.handovers.num_succeeded if self.router.handovers else 0
        return self.seen

    async def play(self):
        faults, pause_s = self.random.choice([0.5, 2, 5]), self.random.choice([0.05, 0.15, 0.4])
        events = {self.arrive: 70, self.cancel: 10, self.reset: 0.7}
        events |= {self.kill: 3 * faults, self.stall: 3 * faults, self.hang: faults / 2, self.restart: 2 * faults}
        for event in self.random.choices(list(events), list(events.values()), k=NUM_EVENTS):
            await asyncio.sleep(self.random.expovariate(1 / pause_s))
            event()
        await self.until(lambda: not self.clients and all(each.done() for each in self.resets))
        await asyncio.gather(*self.resets)
        self.is_troubled = False
        for instance in self.instances:  # A hang goes unnoticed while nothing is asked of the instance.
            if instance.state == "serving" and not instance.is_sound:
                instance.begin_restart()
        await self.until(lambda: all(instance.is_sound for instance in self.instances))
        await asyncio.sleep(5)
        assert_at_rest(self.router, self.instances)
        await asyncio.wait_for(self.router.reset_prefix_cache(), STUCK_S)
        await asyncio.sleep(1)
        assert_empty(self.instances)

    async def until(self, condition):
        deadline = now() + STUCK_S
        while not condition():
            assert now() < deadline, f"stuck: requests {list(self.clients)}"
            await asyncio.sleep(0.2)

    # Events

    def arrive(self):
        """The prompt has part or all of an earlier conversation, and something new."""
        if len(self.clients) >= MAX_CLIENTS:
            return
        random, size = self.random, self.deployment.sides[0].settings.tokens_per_block
        earlier = random.choice(self.texts[-12:])[: random.choice([0, 5, 12, MAX_SEQ_LEN, MAX_SEQ_LEN])]
        prompt = TokenIds((earlier + random.choices(range(3), k=random.randint(0, 14)) or [0])[: MAX_SEQ_LEN - 1])
        self.texts.append(prompt[:])
        salt, scored = random.choice([None] * 7 + ["other"]), random.random() < 0.08
        fields = {
            "prompt": prompt,
            "block_hashes": hash_prompt(prompt, size, salt),
            "cache_salt": salt,
            "max_tokens": random.randint(0, 20),
            "stop_ids": frozenset(random.choice([[], [], [], [2]])),
            "priority": random.choice([0, 0, 0, 0, -1, 1]),
            "session": random.choice([None, None, 1, 2]),
        }
        for choice in range(random.choice([1, 1, 1, 1, 2, 3])):
            request = Request(
                id=next(self.ids), sampling=SamplingParams(choice=choice), score_prompt=scored and not choice, **fields
            )
            Client(self, request, enough=random.randint(1, 100))

    def cancel(self):
        if self.clients:
            self.random.choice(list(self.clients.values())).cancel()

    def reset(self):
        async def reset():
            with suppress(Unavailable):
                await self.router.reset_prefix_cache()

        self.resets.append(asyncio.create_task(reset()))
        self.seen["resets of the prefix cache"] += 1

    def kill(self):
        if instance := self.any_instance("serving", "draining"):
            instance.kill_a_rank()

    def stall(self):
        if instance := self.any_instance("serving", "draining"):
            self.random.choice(instance.replicas).stall(self.random.random())
            self.seen["stalls"] += 1

    def hang(self):
        if instance := self.any_instance("serving", "draining"):
            self.random.choice(instance.replicas).stall(math.inf)

    def restart(self):
        if instance := self.any_instance("serving"):
            instance.begin_restart()

    def any_instance(self, *states):
        return self.random.choice([each for each in self.instances if each.state in states] or [None])

    # What the instances ask of it

    def send(self, index, inputs):
        link = self.router.replicas[index].instance
        self.instances[link.index].send(index - link.replicas[0].index, inputs)

    def connect_sides(self, started):
        """One trial transfer in twenty fails."""
        for other in self.instances:
            if other.replicas and other.side is not started.side and self.random.random() < 0.95:
                prefill, decode = sorted((started.index, other.index))
                self.instances[decode].link.sources.add(prefill)

    def ranks_of(self, source):
        instance = self.instances[source.instance]
        if instance.replicas and instance.link.start == source.start and instance.replicas[source.dp_rank].is_alive:
            return instance.replicas[source.dp_rank]
        return None

    def note_evacuation(self, instance, *, failed):
        for client in self.clients.values():
            key = client_key(client.request)
            client.num_evacuations += 1
            client.num_failures += failed and instance.link.is_up and any(key in each.had for each in instance.replicas)

    def count(self, stats):
        self.seen["preemptions"] += stats.preemptions
        self.seen["tokens restored from a host tier"] += stats.host_hit_tokens
        self.seen["drafts accepted"] += stats.accepted_tokens
