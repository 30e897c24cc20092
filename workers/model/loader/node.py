"""The ranks of one node find each other, share a piece of memory, and keep in step during a load."""

import hashlib
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.parallel_state import NO_DEADLINE
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalRanks:
    """The local ranks are those of one node, which read a checkpoint together into memory that they share."""

    group: Group  # a CPU group of these ranks
    memory: int  # the descriptor of a memfd, which has no name to leave behind and takes no room in /dev/shm

    @contextmanager
    def step(self) -> Iterator[None]:
        """All of the node's ranks leave this block together. If one of them raises in it, all raise with its cause."""
        try:
            yield
        except LaunchError as error:
            cause = f"on node {socket.gethostname()}, {error}"
            self._end_step(cause)
            raise LaunchError(cause) from None
        except Exception as error:
            self._end_step(f"on node {socket.gethostname()}, process {os.getpid()} raised {error!r}")
            raise
        if cause_elsewhere := self._end_step(None):
            raise LaunchError(cause_elsewhere)

    def _end_step(self, cause: str | None) -> str | None:
        """Returns the first failure among the ranks, if there is one."""
        if cause:
            logger.error("%s", cause)  # at once, since a peer may be stuck in a read
        (failed,) = self.group.gather_numbers(1 if cause else 0)
        return next(filter(None, self.group.gather_objects(cause))) if any(failed) else None


@contextmanager
def join_node(cpu_group: Group) -> Iterator[LocalRanks]:
    """Yields the ranks of this one's node. All ranks of `cpu_group` call this at once."""
    with ExitStack() as stack:
        memory = os.memfd_create("kimi-launch-staging")
        stack.callback(os.close, memory)
        if cpu_group.size == 1:
            yield LocalRanks(cpu_group, memory)
            return
        machine = _machine_id()
        offers = zip(*cpu_group.gather_numbers(machine, cpu_group.rank, os.getpid(), memory), strict=True)
        _, owner, pid, descriptor = next(offer for offer in offers if offer[0] == machine)
        try:
            memory = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR)
            stack.callback(os.close, memory)
        except OSError as error:
            logger.warning("this rank cannot share memory with rank %d, so it reads for itself: %s", owner, error)
            owner = cpu_group.rank

        yield LocalRanks(_node_group(cpu_group, owner), memory)


def _node_group(cpu_group: Group, owner: int) -> Group:
    """Returns the ranks that use the memory of rank `owner`, as this one does."""
    owners, ranks = cpu_group.gather_numbers(owner, cpu_group.rank)
    if len(set(owners)) == len(set(ranks)):
        return Group()
    if len(set(owners)) == 1:
        return cpu_group
    members = [rank for rank, its_owner in zip(ranks, owners, strict=True) if its_owner == owner]
    # Only members take part, or torch would have the others split NCCL's communicator. It names such a group by the
    # number of those that exist, so this one stays until the ranks disconnect, and the drafter's gets another name.
    return Group(dist.new_group(members, NO_DEADLINE, "gloo", use_local_synchronization=True))


def _machine_id() -> int:
    """Returns a number that is equal for processes with one kernel, one network and one set of process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = [socket.gethostname(), boot, os.readlink("/proc/self/ns/net"), os.readlink("/proc/self/ns/pid")]
    except OSError as error:
        logger.warning("this rank cannot tell which others are on its node, so it reads for itself: %s", error)
        identity = [os.urandom(16).hex()]
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:7], "little")
