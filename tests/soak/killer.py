"""Kills a rank every few minutes, and then leaves the ranks one long life. A fleet also loses holders, and restarts."""

import itertools
import os
import random
import signal
import time

import psutil

from tests.soak.client import DEADLINE_S
from tests.soak.judge import Fault, Outage, judge_restart
from tests.support.deployments.server import is_alive, wait_until

RANK, HOLDER, ROLLING = "a rank", "a rank and its holder", "a rolling restart"

_INTERVAL_S, _FLEET_INTERVAL_S = 180, 135
_SHARE_WITH_KILLS = 0.6
_RESTART_DEADLINE_S = 240


def schedule(duration_s, *, fleet):
    """Returns each fault with its time."""
    span_s = duration_s * _SHARE_WITH_KILLS
    count = max(3, round(span_s / _FLEET_INTERVAL_S)) if fleet else max(1, round(span_s / _INTERVAL_S))
    faults = [HOLDER if fleet and number % 4 == 0 else RANK for number in range(count)]
    if fleet:
        faults[count // 4 * 2 + 1] = ROLLING
    return [(span_s * number / count, fault) for number, fault in enumerate(faults, 1)]


class Killer:
    def __init__(self, client, admin_key, ledger):
        self._client, self._ledger = client.with_key(admin_key, deadline_s=3 * _RESTART_DEADLINE_S), ledger

    def cause_faults(self, faults, stop):
        began, count = time.monotonic(), len(self._status()["instances"])
        turns = itertools.chain.from_iterable(random.sample(range(count), count) for _ in itertools.count())
        for time_s, fault in faults:
            # A request that two kills have met is failed by design, so none that keeps its deadline may meet two.
            earliest = max((each.began + DEADLINE_S for each in self._ledger.outages), default=0)
            if stop.wait(max(max(began + time_s, earliest) - time.monotonic(), 0)):
                return
            with self._ledger.watching(fault):
                if fault == ROLLING:
                    self._restart_all()
                else:
                    self._kill(next(turns), with_holder=fault == HOLDER)

    def _kill(self, instance, with_holder):
        before = self._status()
        rank = random.choice([each for each in before["ranks"] if each["instance"] == instance])
        outage = Outage(rank["pid"], time.monotonic(), whole=len(before["instances"]) == 1)
        ranks = _processes(before, [instance])
        self._ledger.outages.append(outage)
        if with_holder:
            os.kill(rank["holder_pid"], signal.SIGKILL)
            self._ledger.count("holders killed")
        os.kill(outage.pid, signal.SIGKILL)
        self._ledger.count("kills")
        restarts = before["instances"][instance]["restarts"]
        while (now := self._status()["instances"][instance])["state"] != "serving" or now["restarts"] == restarts:
            if time.monotonic() - outage.began > _RESTART_DEADLINE_S:
                raise Fault(f"the ranks are not back after {_RESTART_DEADLINE_S} s: {now['trouble']}")
            time.sleep(0.25)
        outage.ended = time.monotonic()
        self._check_restart(before, ranks, [instance], rank["holder_pid"] if with_holder else None)

    def _restart_all(self):
        before = self._status()
        instances = list(range(len(before["instances"])))
        ranks, reply = _processes(before, instances), self._client.ask("/restart", {})
        if reply.broken or reply.status != 200 or reply.json()["restarted"] != instances:
            raise Fault(reply.broken or f"status {reply.status}: {reply.body}")
        self._ledger.count("rolling restarts")
        self._check_restart(before, ranks, instances, None)

    def _check_restart(self, before, old_ranks, instances, killed_holder):
        self._ledger.restarts.update(instances)
        mapped = judge_restart(before, self._status(), instances, killed_holder)
        self._ledger.count("ranks that mapped their weights", mapped)
        wait_until(lambda: not any(map(is_alive, old_ranks)))

    def _status(self):
        return self._client.ask("/status").json()


def _processes(status, instances):
    return [psutil.Process(rank["pid"]) for rank in status["ranks"] if rank["instance"] in instances]
