"""On a rank's PYTHONPATH: when the file that SABOTAGE names asks for it, the last rank meets a fault in some phase."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path


def stuck_here():
    threading.Event().wait()


def strike(phase, mesh, spoil):
    orders = Path(os.environ["SABOTAGE"])
    if mesh.rank != mesh.layout.ranks - 1 or not orders.exists():
        return
    fault, wanted = json.loads(orders.read_text())
    if wanted == phase:
        orders.unlink()
        signals = {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}
        if fault in signals:
            os.kill(os.getpid(), signals[fault])
        stuck_here() if fault == "hang" else spoil()


def install():
    while not hasattr(module := sys.modules.get("kimi_launch.workers.runner.model_runner"), "Runner"):
        time.sleep(0.01)
    launch, start = module.Runner.launch, module.Copier._start

    def spoiler(copier, slot):
        return lambda: [array[slot].fill_(255) for array in copier._states]  # NaN, in any float

    def sabotaged_launch(runner, plan):
        slots = [prefill.slot for prefill in plan.prefills if prefill.past] if plan.prefills else plan.decode_slots
        if slots:
            strike(runner.phase, runner.model.rig.mesh, spoiler(runner.copier, slots[0]))
        return launch(runner, plan)

    def sabotaged_start(copier, transfer):
        start(copier, transfer)
        if transfer.states and not transfer.to_host:
            strike("transfer", copier._mesh, spoiler(copier, transfer.states[0][0]))

    module.Runner.launch, module.Copier._start = sabotaged_launch, sabotaged_start


if "SABOTAGE" in os.environ:
    threading.Thread(target=install, daemon=True).start()
