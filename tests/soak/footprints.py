"""What each process of a launch holds over time, and whether that is flat."""

import csv
import re
import time
from collections import defaultdict, namedtuple
from contextlib import suppress
from statistics import median

import psutil

Footprint = namedtuple("Footprint", "memory_mib descriptors threads")
Trend = namedtuple("Trend", "process minutes before after judged")

MOST_GROWTH = Footprint(memory_mib=5, descriptors=8, threads=8)  # the last two go up and down with the connections
SHORTEST_LIFE_S = 480  # a shorter one may be all warm-up
_INTERVAL_S = 3
# Ray's titles; or the script or module that a Python runs.
_TITLE = re.compile(r"(ray::\w+|ray-dashboard-\w+)|\S*python[\d.]* .*?(\w+)(?:\.py\b|(?:\.main)? \d+$| import main)")


def trend_of(process, samples):
    """The first third of the (seconds, footprint) samples is warm-up. Compares the rest's first and last quarters."""
    life_s, warm = samples[-1][0] - samples[0][0], [footprint for _, footprint in samples[len(samples) // 3 :]]
    quarter = max(len(warm) // 4, 1)
    before, after = (Footprint(*map(median, zip(*part, strict=True))) for part in (warm[:quarter], warm[-quarter:]))
    return Trend(process, life_s / 60, before, after, judged=life_s >= SHORTEST_LIFE_S)


def growths(trend):
    return [
        f"{trend.process} is not flat: {name} went from {before:.1f} to {after:.1f}"
        for name, before, after, most in zip(Footprint._fields, trend.before, trend.after, MOST_GROWTH, strict=True)
        if trend.judged and after - before > most
    ]


class Footprints:
    def __init__(self, launch):
        self._launch = launch
        self._samples, self._names = defaultdict(list), {}  # by process

    def watch(self, stop):
        began = time.monotonic()
        while not stop.wait(_INTERVAL_S):
            for process in self._launch.processes():
                with suppress(psutil.Error):
                    # Pages of files are left out: whether they are resident depends on the rest of the machine.
                    memory = process.memory_info()
                    footprint = Footprint(
                        (memory.rss - memory.shared) / 2**20, process.num_fds(), process.num_threads()
                    )
                    self._names[process] = self._name(process)
                    self._samples[process].append((time.monotonic() - began, footprint))

    def trends(self):
        return [trend_of(self._names[process], samples) for process, samples in self._by_name() if len(samples) > 3]

    def save(self, path):
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["process", "seconds", *Footprint._fields])
            for process, samples in self._by_name():
                writer.writerows([self._names[process], round(time_s), *footprint] for time_s, footprint in samples)

    def _by_name(self):
        return sorted(self._samples.items(), key=lambda item: self._names[item[0]])

    def _name(self, process):
        titled = _TITLE.match(" ".join(process.cmdline()))
        name = (
            "launcher"
            if process.pid == self._launch.process.pid
            else titled[titled.lastindex]
            if titled
            else process.name()
        )
        return f"{name} ({process.pid})"
