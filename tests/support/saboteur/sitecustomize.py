"""On a rank's PYTHONPATH: when the file that SABOTAGE names asks for it, a rank meets a fault in some phase."""

import json
import os
import select
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path


def stuck_here():
    threading.Event().wait()


met = Counter()


def strike(phase, parallel_state, spoil):
    """A fault that is a number kills that process instead. An order may let its phase pass some times first."""
    orders = Path(os.environ["SABOTAGE"])
    try:
        fault, wanted, rank, *passes = json.loads(order := orders.read_text())
        if wanted != phase or parallel_state.rank != rank % parallel_state.parallel_config.world_size:
            return
        met[order] += 1
        if met[order] <= sum(passes):
            return
        orders.unlink()
    except FileNotFoundError:  # There is no order, or another instance has taken it.
        return
    del met[order]
    signals = {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}
    if isinstance(fault, int):
        os.kill(fault, signal.SIGKILL)
        select.select([os.pidfd_open(fault)], [], [])
        return
    if fault in signals:
        os.kill(os.getpid(), signals[fault])
    stuck_here() if fault == "hang" else spoil()


def install():
    while not hasattr(module := sys.modules.get("kimi_launch.workers.runner.model_runner"), "ModelRunner"):
        time.sleep(0.01)
    launch, start = module.ModelRunner._forward, module.OffloadWorker._start

    def spoiler(offload_worker, slot):
        return lambda: [array[slot].fill_(255) for array in offload_worker._states]  # NaN, in any float

    def sabotaged_launch(runner, step):
        plan = step.plan
        streams = plan.decode_slots or [run.slot for run in plan.verifies]
        slots = [prefill.slot for prefill in plan.prefills if prefill.prefix_len] if plan.prefills else streams
        if slots:
            strike(runner.phase, runner.parallel_state, spoiler(runner.offload_worker, slots[0]))
        return launch(runner, step)

    def sabotaged_start(offload_worker, transfer):
        start(offload_worker, transfer)
        if transfer.states and not transfer.to_host:
            strike("transfer", offload_worker._parallel_state, spoiler(offload_worker, transfer.states[0]))

    def sabotaged_before_step(offload_worker, ops):
        if any(load.remote_slot is not None for load in ops.loads):
            strike("handover", offload_worker._parallel_state, None)
        before_step(offload_worker, ops)

    before_step, module.OffloadWorker.before_step = module.OffloadWorker.before_step, sabotaged_before_step
    module.ModelRunner._forward, module.OffloadWorker._start = sabotaged_launch, sabotaged_start


if "SABOTAGE" in os.environ:
    threading.Thread(target=install, daemon=True).start()
