"""Real ranks in their own processes, over a real process group, without Ray."""

import gc
import multiprocessing
import os
import queue
import random
import time
from contextlib import contextmanager
from dataclasses import replace

import torch

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.distributed.parallel_state import open_rendezvous
from kimi_launch.workers.engine.pipeline import PipelineRunner
from kimi_launch.workers.messages import EngineCoreInput
from kimi_launch.workers.worker import Worker
from tests.support.workers.engines import merge_outputs

DEADLINE_S = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["kimi_launch.workers.worker"])  # torch is imported once, not once a rank


class QueueChannel:
    def __init__(self, replica, reports):
        self.replica, self.commands, self.reports = replica, _context.Queue(), reports

    def receive(self, *, wait):
        commands = [self.commands.get()] if wait else []
        while True:
            try:
                commands.append(self.commands.get_nowait())
            except queue.Empty:
                return commands

    def send(self, report):
        self.reports.put((self.replica, report))


def check_interpreted_kernels(settings):
    """Puts the Triton kernels of a rank on a CPU, if it has any, under the checks of tests/support/interpreter/."""
    if "triton" in settings.kernels.backends().values():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
        from tests.support.interpreter.launch import check_every_launch

        check_every_launch()


def _run_rank(settings, index, port, channel, prepare, ready, links, sources, numba_off):
    os.environ["NUMBA_DISABLE_JIT"] = numba_off  # a fork has the environment of the first test that made one
    gc.freeze()  # a collection would copy each page that this fork shares with its parent
    torch.set_num_threads(1)
    on_gpus = settings.kernels.capability is not None
    if on_gpus and torch.cuda.device_count() < settings.parallel_config.world_size:
        on_gpus, settings = False, replace(settings, kernels=KernelPolicy())
    if not on_gpus:
        check_interpreted_kernels(settings)
    rank = Worker(settings, index, torch.device(f"cuda:{index}" if on_gpus else "cpu"))
    rank.connect("127.0.0.1", port)
    rank.load()
    rank.allocate()
    chance = random.Random(index)
    # A CPU's steps always are, and would never overlap.
    rank.runner.is_done = PipelineRunner.is_done = lambda *_: chance.random() < 0.2
    ready.put(rank.status())
    if settings.role == "prefill":
        links.put((index, rank.open_kv_server("127.0.0.1")))
    elif sources:
        links.put((index, rank.connect_kv_source(0, 0, sources)))
    if prepare:
        prepare(rank)
    rank.serve(channel)


class Ranks:
    def __init__(self, replicas):
        self.reports, self.ready = _context.Queue(), _context.Queue()
        self.links = _context.Queue()  # a prefill rank's `KVServerInfo`, or a decode rank's trial transfer
        self.transport = None  # over which decode ranks load
        self.channels = [QueueChannel(replica, self.reports) for replica in range(replicas)]
        self.loads = []  # one from each report, of whichever replica
        self.processes, self.killed = [], False

    @property
    def load(self):
        return self.loads[-1]

    def kill(self):
        self.killed = True
        for process in self.processes:
            process.kill()

    def take_statuses(self):
        """Returns each rank's status from just before it began to serve, in any order."""
        return [self.ready.get(timeout=DEADLINE_S) for _ in self.processes]

    def take_links(self):
        links = {}
        while len(links) < len(self.processes):
            links.update([self._next(self.links)])
        return [links[index] for index in sorted(links)]

    def poll(self, timeout_s):
        """Returns a replica and its next report, or None."""
        return self._poll(self.reports, timeout_s)

    def complete(self, requests, replica_of=lambda request: request.id):
        self.submit(requests, replica_of)
        return self.collect(requests)

    def submit(self, requests, replica_of):
        for request in requests:
            for index, channel in enumerate(self.channels):
                mine = replica_of(request) % len(self.channels) == index
                channel.commands.put(EngineCoreInput(new_requests=[request] if mine else []))

    def collect(self, requests, cancel_once_begun=None):
        """`cancel_once_begun`: the id of a further request, which is cancelled at the first report."""
        outputs, wanted = [], {request.id for request in requests}
        while sum(output.finish_reason is not None for output in outputs) < len(requests):
            report = self._next_report()
            outputs += [output for output in report.outputs if output.request_id in wanted]
            self.loads.append(report.scheduler_stats)
            if cancel_once_begun is not None:
                for channel in self.channels:
                    channel.commands.put(EngineCoreInput(aborted_ids=[cancel_once_begun]))
                cancel_once_begun = None
        merged = merge_outputs(outputs)
        return [merged[request.id] for request in requests]

    def reset_prefix_cache(self):
        """No request may be under way, as its outputs would be lost."""
        for channel in self.channels:
            channel.commands.put(EngineCoreInput(reset_prefix_cache=True))
        for _ in self.channels:
            while not self._next_report().prefix_cache_reset:
                pass

    def _next_report(self):
        return self._next(self.reports)[1]

    def _next(self, source):
        deadline = time.monotonic() + DEADLINE_S
        while (found := self._poll(source, 0.5)) is None:
            assert time.monotonic() < deadline, f"no word from the ranks for {DEADLINE_S} s"
        return found

    def _poll(self, source, timeout_s):
        try:
            return source.get(timeout=timeout_s)
        except queue.Empty:
            assert all(process.is_alive() for process in self.processes), "a rank has died"
            return None


@contextmanager
def running_ranks(settings, prepare=None, sources=()):
    """`prepare` is called with each rank, in its own process, before it serves.

    `sources` are the links of the prefill ranks that these load from, as instance 0 in its start 0.
    """
    layout, store = settings.parallel_config, open_rendezvous("127.0.0.1")
    ranks, numba_off = Ranks(layout.dp_size), os.environ.get("NUMBA_DISABLE_JIT", "0")
    channels = [
        ranks.channels[i // layout.attn_tp_size] if layout.is_leader(i) else None for i in range(layout.world_size)
    ]
    shared = prepare, ranks.ready, ranks.links, sources, numba_off
    processes = ranks.processes = [
        _context.Process(target=_run_rank, args=(settings, index, store.port, channel, *shared))
        for index, channel in enumerate(channels)
    ]
    for process in processes:
        process.start()
    try:
        yield ranks
        for channel in ranks.channels:
            channel.commands.put(EngineCoreInput(stop=True))
        for process in processes:
            process.join(DEADLINE_S)
        assert ranks.killed or [process.exitcode for process in processes] == [0] * layout.world_size
    finally:
        ranks.kill()


@contextmanager
def running_sides(prefill_settings, decode_settings, prepare=None):
    """A prefill instance, and a decode instance that is connected to it. `prepare` is for the decode ranks."""
    with (
        running_ranks(prefill_settings) as prefill,
        running_ranks(decode_settings, prepare, prefill.take_links()) as decode,
    ):
        (decode.transport,) = {trial.transport for trial in decode.take_links()}
        yield prefill, decode
