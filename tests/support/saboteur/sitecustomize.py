"""On a rank's PYTHONPATH: when the file that SABOTAGE names asks for it, a rank meets a fault in some phase."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path


def stuck_here():
    threading.Event().wait()


def strike(phase, parallel_state, spoil):
    orders = Path(os.environ["SABOTAGE"])
    try:
        fault, wanted, rank = json.loads(orders.read_text())
    except FileNotFoundError:
        return
    if wanted == phase and parallel_state.rank == rank % parallel_state.parallel_config.world_size:
        orders.unlink()
        signals = {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}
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
        slots = (
            [prefill.slot for prefill in plan.prefills if prefill.prefix_len] if plan.prefills else plan.decode_slots
        )
        if slots:
            strike(runner.phase, runner.parallel_state, spoiler(runner.offload_worker, slots[0]))
        return launch(runner, step)

    def sabotaged_start(offload_worker, transfer):
        start(offload_worker, transfer)
        if transfer.states and not transfer.to_host:
            strike("transfer", offload_worker._parallel_state, spoiler(offload_worker, transfer.states[0]))

    module.ModelRunner._forward, module.OffloadWorker._start = sabotaged_launch, sabotaged_start


if "SABOTAGE" in os.environ:
    threading.Thread(target=install, daemon=True).start()
