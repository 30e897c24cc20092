"""On a rank's PYTHONPATH: most steps seem to be still running when the next is planned, as on a GPU, and so overlap."""

import random
import sys
import threading
import time


def install():
    while not hasattr(module := sys.modules.get("kimi_launch.workers.runner.model_runner"), "ModelRunner"):
        time.sleep(0.1)
    module.ModelRunner.is_done = lambda runner, step: random.random() < 0.1


threading.Thread(target=install, daemon=True).start()
