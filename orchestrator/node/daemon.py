"""This process holds a joined node's Ray, in a session of its own. `join` starts it.

It exits when its pipe closes, when the head goes or when its raylet does, and takes the session with it.
"""

import logging
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.ray_constants import PROCESS_TYPE_RAYLET
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from kimi_launch.orchestrator.cluster.machine import usable_cores, visible_gpus
from kimi_launch.orchestrator.cluster.protocol import Failed, JoinArgs, Ready, Stop
from kimi_launch.orchestrator.cluster.ray_driver import headline
from kimi_launch.orchestrator.cluster.ray_env import OBJECT_STORE_BYTES
from kimi_launch.orchestrator.cluster.ray_processes import keeping_agents
from kimi_launch.orchestrator.cluster.slurm_allocation import DRAIN_SIGNALS
from kimi_launch.orchestrator.utils import processes
from kimi_launch.orchestrator.utils.addresses import host_and_port
from kimi_launch.orchestrator.utils.streams import protect_standard_streams
from kimi_launch.workers.spec.errors import LaunchError

_POLL_S = 0.5
_CONNECT_TIMEOUT_S = 2
_SILENCE_S = 15  # by then the head has given this node up


@keeping_agents()
def _start(join_args: JoinArgs) -> Node:
    """Starts this machine's Ray node.

    `ray start` will not do: it joins only with the setting under which Ray looks for a route to the internet.
    """
    head = host_and_port(*join_args.head)
    try:
        # Ray's own first call would take a refused token for an absent head, and keep trying.
        GcsClient(address=head).internal_kv_get(b"session_name", namespace=b"session", timeout=30)
        parameters = RayParams(
            gcs_address=head,
            node_ip_address=join_args.address,
            node_name=join_args.name,
            temp_dir=str(join_args.scratch),
            num_cpus=usable_cores(),
            num_gpus=len(visible_gpus()),
            object_store_memory=OBJECT_STORE_BYTES,
            dashboard_agent_listen_port=0,
            min_worker_port=0,  # any free port: a range would be shared with other jobs on the node
            max_worker_port=0,
        )
        return Node(parameters, head=False, shutdown_at_exit=False)
    except AuthenticationError:
        raise LaunchError(f"the launch at {head} refused the token; each launch makes a new one") from None
    except Exception as error:
        logging.exception("Ray did not start")
        raise LaunchError(f"cannot join {head}: {headline(error)}") from None


def _watch_head(node: Node, head: tuple[str, int]) -> None:
    """Returns when the launch has ended."""
    heard_at, was_refused = time.monotonic(), False
    while True:
        time.sleep(_POLL_S)
        lost = any(kind == PROCESS_TYPE_RAYLET for kind, _ in node.dead_processes())
        try:
            socket.create_connection(head, timeout=_CONNECT_TIMEOUT_S).close()
            heard_at, was_refused = time.monotonic(), False
        except ConnectionRefusedError:
            if was_refused:
                return
            was_refused = True  # If only the GCS has died, the controller takes its port while requests drain.
            continue
        except OSError:
            if time.monotonic() - heard_at > _SILENCE_S:
                raise LaunchError(f"the head, {host_and_port(*head)}, has not answered for {_SILENCE_S} s") from None
        if lost:
            raise LaunchError("this node's raylet has ended; join again to bring the node back")


def _exit_when_closed(pipe: Connection, scratch: Path) -> None:
    with suppress(EOFError, OSError):
        pipe.recv()
    _exit(scratch)


def _exit(scratch: Path) -> NoReturn:
    processes.end_own_session()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, DRAIN_SIGNALS)  # as `ray_driver` does, and for the same reason
    processes.adopt_orphans()
    protect_standard_streams()
    pipe = Connection(int(sys.argv[1]))
    join_args: JoinArgs = pipe.recv()
    threading.Thread(target=_exit_when_closed, args=(pipe, join_args.scratch), daemon=True).start()
    try:
        node = _start(join_args)
        pipe.send(Ready())
        _watch_head(node, join_args.head)
        pipe.send(Stop())
    except LaunchError as error:
        pipe.send(Failed(str(error)))
    finally:
        _exit(join_args.scratch)


if __name__ == "__main__":
    main()
