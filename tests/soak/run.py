"""The soak itself: a deployment's life under traffic, and the state in which it ends."""

import secrets
import shutil
import signal
import sys
import threading
import time
from functools import partial

from tests.soak import deployments
from tests.soak.client import Client
from tests.soak.credentials import credentials
from tests.soak.footprints import Footprints, growths
from tests.soak.judge import Fault, judge_request_log
from tests.soak.killer import Killer, schedule
from tests.soak.subscriber import ANNOUNCED_AGAIN, Subscriber
from tests.soak.users import COUNTED, Users
from tests.support.deployments.ports import free_ports
from tests.support.deployments.server import wait_until

_PROGRESS_S = 30
_COUNTED = [*COUNTED, "kills", "ranks that mapped their weights", "events: BlockStored", "events: BlockRemoved"]
_COUNTED_IN_A_FLEET = ["holders killed", "rolling restarts", ANNOUNCED_AGAIN]


def soak(options, catalogue, ledger):
    """Returns each process's trend. Everything else goes into the ledger."""
    port = free_ports(2 * deployments.MOST_REPLICAS)
    replay_port, fleet = port + deployments.MOST_REPLICAS, options.profile == "fleet"
    faults, subscriber = schedule(options.minutes * 60, fleet=fleet), Subscriber(ledger)
    ledger.counts.update(dict.fromkeys(_COUNTED + _COUNTED_IN_A_FLEET * fleet, 0))
    with (
        credentials(tls=fleet) as access,
        deployments.under_test(
            options.profile, access.settings, port, replay_port, len(faults), options.kernel_cache
        ) as launch,
    ):
        client, footprints = Client(launch.wait_ready().url, access.user_key, tls=access.tls), Footprints(launch)
        replicas = len(client.ask("/status").json()["replicas"])
        stop, hush = threading.Event(), threading.Event()
        users, start = Users(client, catalogue, ledger, stop), partial(_start, ledger)
        listener = start(subscriber.follow, replicas, port, replay_port, hush)
        threads = [start(users.be_a_user, secrets.randbits(64)) for _ in range(options.users)]
        threads += [start(users.be_an_operator), start(footprints.watch, stop)]
        threads += [start(Killer(client, access.admin_key, ledger).cause_faults, faults, stop)]
        try:
            _show_progress(launch, options.minutes * 60, ledger)
        finally:
            stop.set()
        for thread in threads:
            thread.join()
        hush.set()
        listener.join()
        with ledger.watching("at the end"):
            _settle(client, ledger, subscriber, drafting=deployments.drafts(options.profile))
        with ledger.watching("the stop"):
            if status := launch.finish(signal.SIGTERM):
                raise Fault(f"the launcher's exit status is {status}")
        with ledger.watching("the request log"):
            ledger.count("requests logged", judge_request_log(launch.run_dir, client.answered))
        shutil.copytree(launch.run_dir, options.output / "run", dirs_exist_ok=True)
        (options.output / "launcher.log").write_text(launch.stderr)
    footprints.save(options.output / "footprints.csv")
    trends = footprints.trends()
    for growth in (growth for trend in trends for growth in growths(trend)):
        ledger.fault(growth)
    for log in sorted((options.output / "run").glob("controller*.log")):
        if "Traceback" in log.read_text():
            ledger.fault(f"{log} has a traceback")
    return trends


def _start(ledger, job, *arguments):
    thread = threading.Thread(target=ledger.watching(job.__name__)(job), args=arguments, daemon=True)
    thread.start()
    return thread


def _show_progress(launch, duration_s, ledger):
    began = time.monotonic()
    while (left_s := began + duration_s - time.monotonic()) > 0 and launch.process.poll() is None:
        time.sleep(min(left_s, _PROGRESS_S))
        counts = ledger.counts.copy()
        right = sum(count for name, count in counts.items() if name.startswith("right answers"))
        print(
            f"{(time.monotonic() - began) / 60:5.1f} min: {right:,} right answers, {counts['kills']} kills, "
            f"{len(ledger.divergences)} divergences, {len(ledger.faults)} faults",
            file=sys.stderr,
            flush=True,
        )


def _settle(client, ledger, subscriber, drafting):
    def empty():
        status = client.ask("/status").json()
        busy = any(replica["running"] or replica["waiting"] for replica in status["replicas"])
        return not busy and not status["paused_requests"] and not status["cache"]["device"]["running_bytes"]

    status = client.ask("/status").json()
    replicas = status["replicas"]
    ledger.count("requests resumed", status["resumed_requests"])
    if len(status["instances"]) > 1:
        ledger.count("requests handed over", status["handed_over_requests"])
        ledger.count("tokens transferred", status["transferred_tokens"])
        if failed := status["failed_handovers"]:
            ledger.count("handovers given up", failed)
    ledger.count("preemptions", sum(replica["preemptions"] for replica in replicas))
    ledger.count("sequences on the least used replica", min(replica["served"] for replica in replicas))
    for tier in ("device", "host"):
        ledger.count(f"tokens from the {tier} tier", status["cache"][tier]["hit_tokens"])
    if drafting:
        drafted, accepted = (status["speculation"][name] for name in ("drafted_tokens", "accepted_tokens"))
        ledger.count("drafts accepted", accepted)
        ledger.count("drafts rejected", drafted - accepted)
    wait_until(empty)
    for replica in replicas:
        caused, cleared = ledger.restarts[replica["instance"]], subscriber.times_cleared[replica["replica"]]
        if not caused == cleared == (restarts := status["instances"][replica["instance"]]["restarts"]):
            raise Fault(
                f"replica {replica['replica']} was to restart {caused} times, and had {restarts} restarts "
                f"and {cleared} AllBlocksCleared events"
            )
