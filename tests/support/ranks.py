"""Real ranks in their own processes, over a real process group, without Ray."""

import multiprocessing
import queue
from contextlib import contextmanager
from dataclasses import replace

import torch

from kimi_launch.kernels.support import KernelPolicy
from kimi_launch.workers.engine.messages import Command
from kimi_launch.workers.parallel.mesh import open_rendezvous
from kimi_launch.workers.rank import Rank
from tests.support.engines import merge_outputs

DEADLINE_S = 120

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["kimi_launch.workers.rank"])  # torch is imported once, not once a rank


class QueueMailbox:
    def __init__(self, reports):
        self.commands, self.reports = _context.Queue(), reports

    def receive(self, *, wait):
        commands = [self.commands.get()] if wait else []
        while True:
            try:
                commands.append(self.commands.get_nowait())
            except queue.Empty:
                return commands

    def send(self, report):
        self.reports.put(report)


def _run_rank(settings, index, port, mailbox, prepare):
    torch.set_num_threads(1)
    on_gpus = torch.cuda.device_count() >= settings.layout.ranks
    rank = Rank(
        settings if on_gpus else replace(settings, kernels=KernelPolicy()),
        index,
        torch.device(f"cuda:{index}" if on_gpus else "cpu"),
    )
    rank.connect("127.0.0.1", port)
    rank.load()
    rank.allocate()
    if prepare:
        prepare(rank)
    rank.serve(mailbox)


class Ranks:
    def __init__(self, replicas):
        self.reports = _context.Queue()
        self.mailboxes = [QueueMailbox(self.reports) for _ in range(replicas)]
        self.load = None  # in the latest report

    def complete(self, requests, replica_of=lambda request: request.id):
        for request in requests:
            for index, mailbox in enumerate(self.mailboxes):
                mine = replica_of(request) % len(self.mailboxes) == index
                mailbox.commands.put(Command(submit=[request] if mine else []))
        return self.collect(requests)

    def collect(self, requests):
        outputs = []
        while sum(output.finish_reason is not None for output in outputs) < len(requests):
            report = self.reports.get(timeout=DEADLINE_S)
            outputs, self.load = outputs + report.outputs, report.load
        merged = merge_outputs(outputs)
        return [merged[request.id] for request in requests]


@contextmanager
def running_ranks(settings, prepare=None):
    """`prepare` is called with each rank, in its own process, before it serves."""
    layout, store = settings.layout, open_rendezvous("127.0.0.1")
    ranks = Ranks(layout.replicas)
    mailboxes = [
        ranks.mailboxes[i // layout.replica_ranks] if layout.is_leader(i) else None for i in range(layout.ranks)
    ]
    processes = [
        _context.Process(target=_run_rank, args=(settings, index, store.port, mailbox, prepare))
        for index, mailbox in enumerate(mailboxes)
    ]
    for process in processes:
        process.start()
    try:
        yield ranks
        for mailbox in ranks.mailboxes:
            mailbox.commands.put(Command(stop=True))
        for process in processes:
            process.join(DEADLINE_S)
        assert [process.exitcode for process in processes] == [0] * layout.ranks
    finally:
        for process in processes:
            process.kill()
