"""Checks run side by side, each in its own processes and with a deadline, so that no failure hides another."""

import faulthandler
import logging
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from benchmarks.gpu.results import Row, summary

GRACE_S = 5  # for a process that is past its deadline to write its stacks, and for a killed one to go

# A process is forked from a server that has imported torch but has never used CUDA.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["kimi_launch.workers.worker"])


class Finding(NamedTuple):
    """A check reports each of these at once, so that a later crash does not lose it."""

    text: str
    verdict: Literal["passed", "failed", "skipped"] = "passed"
    figures: Row | None = None


class _Ending(NamedTuple):
    """A process sends this last. With a finding it has given up, and its peers would wait for it for ever."""

    finding: Finding | None = None


class Skipped(Exception):
    """This machine cannot run the check, through no fault of the engine."""


Work = Callable[[], Iterable[Finding]]


class Check:
    """A running check has a process and a log for each rank."""

    def __init__(self, name: str, ranks: Sequence[Work], log_folder: Path, seconds: float) -> None:
        self.name, self._seconds, self._began = name, seconds, time.monotonic()
        self.findings: list[Finding] = []
        self.pipes: dict[Connection, int] = {}  # from the ranks that have not ended
        self._logs = [log_folder / f"{name.replace(' ', '-')}-{index}.log" for index in range(len(ranks))]
        self._processes = []
        log_folder.mkdir(parents=True, exist_ok=True)
        for index, (work, log) in enumerate(zip(ranks, self._logs, strict=True)):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_run, args=(work, sender, log, seconds), daemon=True)
            process.start()
            sender.close()
            self.pipes[receiver] = index
            self._processes.append(process)

    @property
    def seconds_left(self) -> float:
        return self._began + self._seconds - time.monotonic()

    def hear(self, pipe: Connection) -> None:
        """Takes one message from a rank, or the news of its death."""
        index = self.pipes[pipe]
        try:
            message = pipe.recv()
        except EOFError:
            self._processes[index].join(GRACE_S)
            self.give_up(index)
            return
        if isinstance(message, Finding):
            self._note(message)
        elif message.finding:
            self._note(message.finding)
            self.stop()
        else:
            del self.pipes[pipe]

    def give_up(self, index: int) -> None:
        """Fails the check for a rank that has died or is late."""
        if self.seconds_left <= 0:
            fate = f"did not end within {self._seconds:.0f} s"
        else:
            fate = f"died with exit code {self._processes[index].exitcode}"
        self._note(Finding(f"rank {index} {fate}; see {self._logs[index]}", "failed"))
        self.stop()

    def stop(self) -> None:
        """Waits for the processes to go, since the GPU's memory is free only then."""
        self.pipes.clear()
        for process in self._processes:
            process.kill()
            process.join(GRACE_S)

    def row(self) -> Row:
        row: Row = {"findings": [finding.text for finding in self.findings]}
        for finding in self.findings:
            row |= finding.figures or {}
        for key, verdict in (("error", "failed"), ("skipped", "skipped")):
            if texts := [finding.text for finding in self.findings if finding.verdict == verdict]:
                row[key] = "; ".join(texts)
        return row | {"seconds": time.monotonic() - self._began, "logs": list(map(str, self._logs))}

    def _note(self, finding: Finding) -> None:
        if finding not in self.findings:  # ranks often find the same
            self.findings.append(finding)
            print(f"  {self.name}: {finding.text}", flush=True)


def as_they_end(checks: Iterable[Check]) -> Iterator[Check]:
    running = list(checks)
    while running:
        owners = {pipe: check for check in running for pipe in check.pipes}
        ready = wait(list(owners), min(check.seconds_left for check in running) + GRACE_S)
        for pipe, check in owners.items():
            if pipe in ready and pipe in check.pipes:
                check.hear(pipe)
            elif pipe in check.pipes and check.seconds_left <= -GRACE_S:
                check.give_up(check.pipes[pipe])
        for check in [each for each in running if not each.pipes]:
            check.stop()
            running.remove(check)
            yield check


def _run(work: Work, sender: Connection, log: Path, seconds: float) -> None:
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)  # shows where it hangs, and ends an orphan too
    torch.set_num_threads(1)
    try:
        for finding in work():
            sender.send(finding)
        ending = _Ending()
    except Skipped as reason:
        ending = _Ending(Finding(str(reason), "skipped"))
    except Exception as error:
        traceback.print_exc()
        ending = _Ending(Finding(f"{summary(error)}; see {log}", "failed"))
    sender.send(ending)
