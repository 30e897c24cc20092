"""This module makes the folder and environment that keep a Ray private. Ray reads much of it when it is imported."""

import os
import secrets
import site
import tempfile
from pathlib import Path

OBJECT_STORE_BYTES = 80 << 20  # just above Ray's minimum: no tensor passes through it

# Ray adds about 75 bytes to its folder's path to name a socket, and the whole may have 107.
_LONGEST_TEMP_ROOT = 16

_FOR_EVERY_DRIVER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Use loopback unless given an address, instead of asking for the route to a public DNS server.
    # A driver that joins a cluster takes the address of the node that it is on.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder
    # gRPC reads this before `https_proxy` and `http_proxy`, and takes an empty value for no proxy. Unlike `no_proxy`,
    # it also covers the nodes that have yet to join.
    "grpc_proxy": "",
}

NO_DNS = {"RES_OPTIONS": "attempts:0"}  # torch would look up each peer's name, only to log it

_FOR_A_PRIVATE_RAY = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_REPORT_URL": "",  # "disabled" is itself reported, if there is somewhere to send it
    "AUTOSCALER_METRIC_PORT": "0",  # these two are otherwise the same for every Ray on the host
    "DASHBOARD_METRIC_PORT": "0",
    "RAY_enable_worker_prestart": "0",  # ranks cannot use spare workers: they have their own environment
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # by default a rank would yield to the dashboard
    "RAY_memory_monitor_refresh_ms": "0",  # it kills a worker to make room, and we have none to spare
}

# A node is dead after three failed checks in a row: 1.5 s if its raylet was killed, and a minute if it is silent,
# since a load may stall a node's processes and fill its network. Ray cannot change this later, so while the ranks
# serve, `node_watch` notices a silent node sooner. The user's own values take precedence.
_HEALTH_CHECK = {
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "20000",
    "RAY_health_check_failure_threshold": "3",
}

# What a shell or a job may have inherited from another cluster.
_OF_ANOTHER_RAY = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_OVERRIDE_DASHBOARD_URL",
    "RAY_REDIS_ADDRESS",
)


def make_scratch() -> Path:
    """Makes a folder that only this user can enter, with a path short enough for Ray's sockets."""
    root = tempfile.gettempdir()
    short = len(os.fsencode(root)) <= _LONGEST_TEMP_ROOT
    return Path(tempfile.mkdtemp(prefix="kimi-", dir=root if short else "/tmp"))


def token_file(scratch: Path) -> Path:
    return scratch / "token"


def joining_environment() -> dict[str, str]:
    """Returns the environment for a driver of the user's cluster, whose token Ray finds in its usual places."""
    return {**os.environ, **_FOR_EVERY_DRIVER}


def private_environment(scratch: Path, token: str | None = None, *, dns: bool = False) -> dict[str, str]:
    """Returns the environment for starting a node of a private Ray. Puts the token, or a new one, in `scratch`."""
    token_file(scratch).touch(mode=0o600)
    token_file(scratch).write_text(token or secrets.token_hex(32))
    # Without this file in its home, the dashboard asks cloud metadata services where it is running.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        **_HEALTH_CHECK,
        **{name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_RAY},
        **_FOR_EVERY_DRIVER,
        **_FOR_A_PRIVATE_RAY,
        **({} if dns else NO_DNS),
        "RAY_AUTH_TOKEN_PATH": str(token_file(scratch)),
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),  # or `pip install --user` would move with the home
        "TMPDIR": str(scratch),
        "RAY_TMPDIR": str(scratch),
    }


def importable(environment: dict[str, str]) -> dict[str, str]:
    """Lets a child import this package from a checkout, which may be only on our own `sys.path`."""
    root = Path(__file__).parents[3]  # the folder that holds kimi_launch
    if root.name in ("site-packages", "dist-packages"):
        return environment
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [str(root), environment.get("PYTHONPATH")]))}
