"""The launcher brings the other nodes into a private Ray, and waits until they have all joined."""

import shlex
from dataclasses import dataclass

from kimi_launch.orchestrator.cluster import slurm_allocation
from kimi_launch.orchestrator.cluster.protocol import HeadStarted, Joined
from kimi_launch.orchestrator.cluster.run_folder import DeploymentFailed, RunFolder
from kimi_launch.orchestrator.launcher.controller_process import ControllerProcess
from kimi_launch.orchestrator.launcher.display import Display
from kimi_launch.orchestrator.launcher.srun import JoinSteps
from kimi_launch.orchestrator.utils.addresses import LOOPBACK, default_address, own_address
from kimi_launch.orchestrator.utils.clock import AwakeClock
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.errors import LaunchError

_POLL_S = 0.1


@dataclass(frozen=True, kw_only=True)
class ExpectedNodes:
    """This says which nodes are to join the head, and who starts them."""

    address: str = LOOPBACK  # the head's address
    others: int = 0  # the number of nodes besides the head
    names: tuple[str, ...] = ()  # their names, where Slurm can tell
    by_srun: bool = False  # the launcher starts them as job steps
    by_hand: bool = False  # the user starts them; if neither is set, a job script does


def find_expected_nodes(nodes: int, node_address: str | None, nodes_started: bool) -> ExpectedNodes:
    """Works out the head's address and the other nodes, from the Slurm job if there is one."""
    chosen = None if node_address is None else own_address(node_address)
    if nodes == 1:
        return ExpectedNodes()
    in_job = slurm_allocation.job_id() is not None
    names: list[str] = []
    if in_job:
        slurm_allocation.require_nodes(nodes)
        try:
            names = slurm_allocation.other_nodes(nodes)
            chosen = chosen or slurm_allocation.address_facing(names[0])
        except LaunchError:
            if not nodes_started:  # else this may be a container, which seldom has Slurm's commands
                raise
    return ExpectedNodes(
        address=chosen or default_address(),
        others=nodes - 1,
        names=tuple(names),
        by_srun=in_job and not nodes_started,
        by_hand=not in_job and not nodes_started,
    )


def wait_for_nodes(
    expected: ExpectedNodes,
    controller: ControllerProcess,
    steps: JoinSteps,
    run_folder: RunFolder,
    token: str,
    display: Display,
    timeout_s: float,
) -> None:
    """Returns once every node has joined. `timeout_s` runs from the latest arrival."""
    head = controller.expect(HeadStarted).address
    run_folder.invite(head, token)
    if expected.by_srun:
        display.say(f"starting {', '.join(expected.names)}")
        steps.start(expected.names, head, token)
    elif expected.by_hand:
        display.say(_instructions(expected, head, run_folder))
    else:
        display.say(f"waiting for {counted(expected.others, 'more node')} to join {head}")

    present: tuple[tuple[str, str], ...] = ()
    clock = AwakeClock()
    deadline = clock.now() + timeout_s
    while len(present) < expected.others:
        controller.watch(_POLL_S)
        if (joined := controller.latest(Joined)) and joined.nodes != present:
            for name, address in joined.nodes:
                if (name, address) not in present:
                    display.say(f"node {name} ({address}) has joined")
            present, deadline = joined.nodes, clock.now() + timeout_s
        # Someone who types the line sees a failure there, and can try again.
        if not expected.by_hand and (failures := steps.failures() or run_folder.join_failures()):
            raise DeploymentFailed("\n".join(f"node {name} could not join: {why}" for name, why in failures.items()))
        if clock.now() > deadline:
            raise DeploymentFailed(_absence(expected, present, head, timeout_s))


def _instructions(expected: ExpectedNodes, head: str, run_folder: RunFolder) -> str:
    where = "the other node" if expected.others == 1 else f"each of the {expected.others} other nodes"
    return (
        f"run this on {where}:\n"
        f"  {shlex.join(['kimi-launch', 'join', head, '--token-file', str(run_folder.ray_token)])}\n"
        "a node that cannot see that file needs a copy of it, or its text in RAY_AUTH_TOKEN"
    )


def _absence(expected: ExpectedNodes, present: tuple[tuple[str, str], ...], head: str, timeout_s: float) -> str:
    missing = [name for name in expected.names if name not in dict(present)]
    who = f"node {', '.join(missing)}" if missing else counted(expected.others - len(present), "more node")
    here = ", ".join(f"{name} ({address})" for name, address in present) or "none"
    return (
        f"{who} did not join {head} within {timeout_s:g} s (supervision.startup_timeout_s); joined so far: {here}\n"
        "  if the others cannot reach that address, choose another with --node-address"
    )
