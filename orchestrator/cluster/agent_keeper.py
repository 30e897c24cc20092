"""This script runs one of a raylet's two agents, and starts it again on the same ports whenever it dies.

A raylet exits with either agent, and no setting of Ray's changes that. So the raylet is given this script to watch
instead. It imports only the standard library, since every node runs it twice.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 60.0

# An agent writes each port that it has taken to a file of this name, from which the raylet learns it only once.
_PORT_FILES = {
    "--grpc-port": "metrics_agent_port",
    "--listen-port": "dashboard_agent_listen_port",
    "--metrics-export-port": "metrics_export_port",
    "--runtime-env-agent-port": "runtime_env_agent_port",
}


def with_same_ports(command: list[str]) -> list[str]:
    """Raises `FileNotFoundError` if the agent never got as far as taking its ports."""
    options = dict(word.split("=", 1) for word in command if "=" in word)
    folder, node = Path(options["--session-dir"]), options["--node-id"]
    ports = {
        flag: int((folder / f"{name}_{node}").read_text()) for flag, name in _PORT_FILES.items() if flag in options
    }
    return [*command, *(f"{flag}={port}" for flag, port in ports.items() if port > 0)]  # The last value counts.


def main() -> None:
    command = first_command = sys.argv[1:]
    raylet, wait_s = os.getppid(), _FIRST_WAIT_S
    os.environ["RAY_RAYLET_PID"] = str(os.getpid())  # An agent exits unless this is its parent.
    while True:
        began = time.monotonic()
        status = subprocess.call(command)
        if os.getppid() != raylet:
            return
        try:
            command = with_same_ports(first_command)
        except FileNotFoundError:
            sys.exit(1)  # The raylet then reports that it could not start.
        wait_s = _FIRST_WAIT_S if time.monotonic() - began > _LONGEST_WAIT_S else min(2 * wait_s, _LONGEST_WAIT_S)
        print(f"an agent has ended with status {status}, and starts again in {wait_s:g} s", file=sys.stderr)
        time.sleep(wait_s)


if __name__ == "__main__":
    main()
