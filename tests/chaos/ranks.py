"""A replica is the real engine core and scheduler, on ranks whose memory holds the tokens that made it.

What a step writes can be read by another replica only once all its ranks have ended it.
A load copies whatever is there.
"""

import asyncio
import math
from dataclasses import replace

from kimi_launch.orchestrator.cluster import encoding
from kimi_launch.orchestrator.simulator.clock import Process
from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.engine.pipeline import PipelinedEngineCore
from kimi_launch.workers.engine.sync import step_sync_for
from kimi_launch.workers.messages import Logprobs, LogprobTable
from kimi_launch.workers.scheduler.scheduler import Scheduler
from tests.support.workers.pretend_rank import IN_FLIGHT, PretendPipeline, PretendRank

LOAD_TIMEOUT_S = 2.0
HOST_S, POLL_S = 0.002, 0.05
TORN = ("torn",)


def now():
    return asyncio.get_running_loop().time()


def client_key(request):
    """All attempts and exports of one client's request have the same key, while the router has them."""
    return id(request.prompt), request.sampling.choice


class Wire:
    """It delivers in order, after a random delay."""

    def __init__(self, random, deliver):
        self.random, self.deliver, self.free_at = random, deliver, 0.0

    def put(self, payload):
        delay = self.random.uniform(0, 0.2 if self.random.random() < 0.02 else 0.003)
        self.free_at = max(self.free_at + 1e-6, now() + delay)
        asyncio.get_running_loop().call_at(self.free_at, self.deliver, payload)


class Ranks:
    """This is the runner, the group and the channel of one replica's engine core, in one start of its instance."""

    def __init__(self, instance, dp_rank, rendezvous, hosts, host_index):
        self.fleet, self.random, self.seen = instance.fleet, instance.fleet.random, instance.fleet.seen
        self.dp_rank, self.rendezvous, settings = dp_rank, rendezvous, instance.side.settings
        self.is_pipelined = settings.parallel_config.pp_size > 1
        self.rank = (PretendPipeline if self.is_pipelined else PretendRank)(settings)
        self.rank.end = self.verdict
        self.stages = [self.rank, self.rank.earlier] if self.is_pipelined else [self.rank]
        for stage, host in zip(self.stages, hosts or (), strict=False):
            stage.host = host
        self.steps, self.device_free_at, self.written_at, self.stalled_until = 0, 0.0, 0.0, 0.0
        self.is_connected, self.is_alive, self.is_asleep = True, True, False
        self.inputs, self.unread = [], {}  # The second has when each request that it has not read was sent.
        self.sent, self.had = {}, set()  # It has been sent these requests, by id, and has read those with these keys.
        self.ends_at, self.loads = {}, {}  # by transfer
        self.being_written = []  # (until when, pages, slots)
        self.inbound = Wire(self.random, self.arrive)
        self.outbound = Wire(self.random, lambda payload: self.is_connected and instance.deliver(dp_rank, payload))
        self.scheduler = Scheduler(settings, instance.side.sizes)
        if host_index:
            self.scheduler.kv_cache_manager.block_pool.adopt_host_index(host_index)
            self.seen["snapshots taken over from a host tier"] += len(host_index.snapshots)
        self.engine = (PipelinedEngineCore if self.is_pipelined else EngineCore)(
            self.scheduler, self, step_sync_for(settings.parallel_config, lambda _: None, self)
        )
        self.process = Process(lambda: self.engine.serve(self))

    # Faults

    @property
    def hangs(self):
        return self.stalled_until == math.inf

    def stall(self, seconds):
        self.stalled_until = max(self.stalled_until, now() + seconds)

    def sleep_until(self, when_s):
        self.process.sleep_until(when_s)
        if not self.hangs:
            self.process.sleep_until(self.stalled_until)
        if self.hangs:
            self.process.suspend()

    def take_host_index(self):
        """As a worker does. A frozen engine would block the simulation's only thread, so it is stopped first."""
        self.stall(math.inf)
        self.process.kill()
        if self.is_alive and self.engine.freeze(0):
            return self.scheduler.kv_cache_manager.block_pool.host_index()
        return None

    def end(self):
        """Returns what the holders keep."""
        self.is_alive = self.is_connected = False
        self.process.kill()
        return [{at: TORN if held == IN_FLIGHT else held for at, held in each.host.items()} for each in self.stages]

    # The runner

    def start(self, plan):
        self.sleep_until(now() + HOST_S)
        ops, begins_s = plan.cache, max(now(), self.device_free_at)
        self.steps += plan.runs_model
        self.device_free_at = begins_s + plan.runs_model * self.random.uniform(0.005, 0.03)
        for transfer in ops.transfers:
            takes_s = self.random.choice([0, 0, 0.01, 0.05, 0.4]) * self.random.random()
            self.ends_at[transfer.id] = max(begins_s, self.written_at) + takes_s
        if plan.prefills:  # Another rank may be behind the leader.
            self.written_at = max(self.written_at, self.device_free_at + self.random.choice([0, 0, 0, 0.1]))
        for load in ops.loads:
            self.ends_at[load.id] = self.begin_load(load, begins_s)
        if ops.awaited and not (plan.runs_model or plan.ahead):
            self.sleep_until(min(self.ends_at[ops.awaited[0]], now() + POLL_S))
        before = dict(self.rank.pages), dict(self.rank.states)
        awaited = [each for each in ops.awaited if each not in self.loads]
        if self.engine.step_sync.stopped:  # The last plan is empty.
            awaited = list(self.rank.transfers)
        step = self.rank.start(replace(plan, cache=replace(ops, awaited=awaited)))
        step.plan, step.ends_s = plan, self.device_free_at + 0.02 * self.is_pipelined * plan.has_work
        self.note_writes(step, *before)
        for load in ops.loads:
            self.fill(load, [IN_FLIGHT] * len(load.pages), IN_FLIGHT)
        for load_id in [each for each in self.loads if self.ends_at[each] <= now()]:
            step.transfers[load_id] = self.end_load(load_id)
        for prefill in plan.prefills:
            if prefill.scored_ids:  # A token's score is its position.
                table = step.sampled.prompt_logprobs[prefill.slot] = LogprobTable(0)
                for row in range(len(prefill.scored_ids)):
                    table.append(Logprobs(prefill.prefix_len + 1 + row, []))
        return step

    def wait_until_nearly_done(self, step):
        self.sleep_until(step.ends_s - 0.004 - 0.02 * self.is_pipelined)

    def is_done(self, step):
        return step.ends_s <= now()

    def finish(self, step):
        self.sleep_until(step.ends_s)
        return step.sampled

    def gather_numbers(self, *numbers):
        return self.rendezvous.gather(self.dp_rank, self.process, numbers)

    def verdict(self, transfer_id):
        if self.ends_at[transfer_id] > now() + 1e-6:
            return None
        transfer, _ = self.rank.transfers[transfer_id]
        fails = bool(transfer.pages or transfer.states) and self.fleet.is_troubled and self.random.random() < 0.03
        self.seen["failed host transfers"] += fails
        return not fails

    # Loads

    def note_writes(self, step, pages, states):
        self.being_written = [each for each in self.being_written if each[0] > now()]
        slots = {prefill.slot for prefill in step.plan.prefills}
        written = {page for slot in slots for page in self.rank.tables[slot] if page in self.rank.pages}
        written = {page for page in written if self.rank.pages[page] != pages.get(page)}
        self.being_written.append((self.written_at, written, slots))

    def read(self, load):
        """Returns what another replica would find now in the pages and the slot of a load."""
        rank, unfinished = self.rank, [each for each in self.being_written if each[0] > now() + 1e-6]
        pages = rank.ungathered.union(*(each[1] for each in unfinished))
        is_torn = any(load.remote_slot in each[2] for each in unfinished)
        found = [TORN if page in pages else rank.pages.get(page, TORN) for page in load.remote_pages]
        return found, TORN if is_torn else rank.states.get(load.remote_slot, TORN)

    def begin_load(self, load, begins_s):
        """Returns when it will end. It reads at once and at its end, and what has changed in between is torn."""
        source, chance = self.fleet.ranks_of(load.source), self.random.random() if self.fleet.is_troubled else 1
        fails, is_slow = chance < 0.05, 0.03 < chance < 0.12
        self.loads[load.id] = load, source.read(load) if source and not fails else None
        self.seen.update({"loads": 1, "slow loads": is_slow})
        self.seen["loads while the prefill goes on"] += load.remote_slot is None
        return begins_s + self.random.uniform(0, LOAD_TIMEOUT_S if is_slow else 0.03)

    def end_load(self, load_id):
        load, first = self.loads.pop(load_id)
        if not (first and (source := self.fleet.ranks_of(load.source))):
            self.fill(load, [TORN] * len(load.pages), TORN, ends=True)
            self.seen["failed loads"] += 1
            return False
        pages, state = source.read(load)
        pages = [page if page == earlier != IN_FLIGHT else TORN for page, earlier in zip(pages, first[0], strict=True)]
        self.fill(load, pages, state if state == first[1] != IN_FLIGHT else TORN, ends=True)
        return True

    def fill(self, load, pages, state, *, ends=False):
        for stage in self.stages:
            units = [(stage.pages, page, held) for page, held in zip(load.pages, pages, strict=True)]
            for pool, unit, held in units + [(stage.states, load.slot, state)] * (load.remote_slot is not None):
                assert (pool.get(unit) == IN_FLIGHT) == ends, "a load shares its memory with another transfer"
                pool[unit] = held
            stage.ungathered -= set(load.pages)

    # The channel

    def put(self, inputs):
        self.unread |= {request.id: now() for request in inputs.new_requests}
        self.sent |= {request.id: request for request in inputs.new_requests}
        self.inbound.put(encoding.encode_input(inputs))

    def arrive(self, payload):
        self.inputs.append(encoding.decode_input(payload))
        if self.is_asleep:
            self.is_asleep = False
            self.process.resume()

    def receive(self, *, wait):
        if wait and not self.inputs:
            self.is_asleep = True
            self.process.suspend()
        self.sleep_until(0)
        inputs, self.inputs, self.unread = self.inputs, [], {}
        self.had |= {client_key(self.sent[request.id]) for each in inputs for request in each.new_requests}
        return inputs

    def send(self, report):
        for payload in encoding.encode_outputs(report):
            self.outbound.put(payload)
