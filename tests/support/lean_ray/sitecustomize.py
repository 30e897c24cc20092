"""On a deployment's PYTHONPATH, unless its test is marked `whole_ray`: spares it work that the test never looks at.

Ray's GCS, raylets and workers do all that they always do, and each daemon is still a process that a launch must end.
"""

import gc
import signal
import sys

gc.set_threshold(100_000)  # importing Ray and torch makes a great many objects, and little garbage

script = sys.argv[0]
if script.endswith(("/ray/dashboard/dashboard.py", "/ray/dashboard/agent.py")):
    sys.argv.append("--minimal")  # as Ray starts them when it is installed without its `default` extra
elif script.endswith(("/ray/autoscaler/_private/monitor.py", "/ray/_private/log_monitor.py")):
    while True:  # no deployment autoscales, or has its ranks' logs sent to the driver
        signal.pause()
