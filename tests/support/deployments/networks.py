"""Two machines, as far as the network can tell: namespaces that one cable joins, with no route to anywhere else."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.needs import skip_or_fail

_IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
_CLONE_NEWNET = 0x40000000
_WITH_OWN_SYSFS = 'mount -t sysfs sysfs /sys && exec "$@"'


class Machine:
    def __init__(self, holder, address):
        self.pid, self.address = holder.pid, address
        self.wrapper = ("nsenter", f"--target={self.pid}", "--net", "--")
        # UCX lists interfaces in /sys, which shows those of the namespace in which it was mounted.
        self.wrapper_for_ucx = (*self.wrapper, "unshare", "--mount", "sh", "-c", _WITH_OWN_SYSFS, "sh")

    def ip(self, words):
        subprocess.run([*self.wrapper, _IP, *words.split()], check=True)

    def packets_without_a_route(self):
        """Every attempt to reach an address off the cable counts, even a UDP `connect` that sends nothing."""
        with open(f"/proc/{self.pid}/net/snmp") as table:
            names, values = (line.split() for line in table if line.startswith("Ip:"))
        return int(values[names.index("OutNoRoutes")])

    def network(self):
        return network_of(self.pid)


@contextmanager
def network_of(pid):
    """Sockets that this thread opens meanwhile are on that process's network, and stay there."""
    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{pid}/ns/net") as inside:
        _enter(inside)
        try:
            yield
        finally:
            _enter(own)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@contextmanager
def two_machines():
    """At 10.77.0.1 and 10.77.0.2, each on an interface called `cable`."""
    if not (_IP and shutil.which("unshare") and shutil.which("nsenter")):
        skip_or_fail("needs ip, unshare and nsenter (Debian's iproute2 and util-linux)")
    if subprocess.run(["unshare", "--net", _IP, "link", "add", "type", "veth"], capture_output=True).returncode:
        skip_or_fail("needs the right to make network namespaces and veth links")
    with ExitStack() as stack:
        machines = []
        for number in (1, 2):
            command = ["unshare", "--net", "sh", "-c", "echo made; read -r _"]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline()
            machines.append(Machine(holder, f"10.77.0.{number}"))
        machines[0].ip(f"link add cable type veth peer name cable netns {machines[1].pid}")
        for machine in machines:
            machine.ip(f"address add {machine.address}/24 dev cable")
            machine.ip("link set cable up")
            machine.ip("link set lo up")
        yield machines
