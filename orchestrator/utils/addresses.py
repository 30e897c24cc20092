"""These functions parse network addresses, and choose the one by which other machines should reach this one.

Only `silence_at` contacts another machine.
"""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from kimi_launch.workers.spec.errors import LaunchError

LOOPBACK = "127.0.0.1"

_CONNECT_TIMEOUT_S = 5


def own_address(given: str) -> str:
    """Returns the address that `--node-address` names, by number, by host name or by an interface such as `ib0`."""
    if given in psutil.net_if_addrs():
        if found := _addresses_of(given):
            return found[0]
        raise LaunchError(f"--node-address {given}: that interface has no address")
    with suppress(OSError, UnicodeError):
        family, (address, *_) = resolve(given, 0)
        if not ipaddress.ip_address(address).is_unspecified:
            with socket.socket(family) as probe:
                probe.bind((address, 0))
            return str(address)
    choices = ", ".join(f"{address} ({name})" for name in psutil.net_if_addrs() for address in _addresses_of(name))
    raise LaunchError(f"--node-address {given!r} is not an address of this machine, which has {choices}")


def address_towards(peer: str) -> str:
    """Returns the address from which this machine would reach another of the cluster."""
    try:
        family, address = resolve(peer, 9)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # for UDP this only looks the route up
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot reach {peer} from this machine: {getattr(error, 'strerror', error)}") from None


def default_address() -> str:
    """Returns the address of the default route's interface, or else of any that is up, or else loopback."""
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    addresses = (address for name in [*_default_interfaces(), *up] for address in _addresses_of(name))
    return next((address for address in addresses if not ipaddress.ip_address(address).is_loopback), LOOPBACK)


def split_address(text: str) -> tuple[str, int] | None:
    """Returns the parts of HOST:PORT, or None if the text is something else."""
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text:
            return parts.hostname, parts.port
    return None


def host_and_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def interface_of(address: str) -> str | None:
    """Returns the network interface that carries one of this machine's addresses."""
    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    return interfaces.get(address) or (interfaces.get(LOOPBACK) if is_loopback(address) else None)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def silence_at(peer: tuple[str, int]) -> str | None:
    """Returns why nothing answers at `peer`, or None if something does."""
    try:
        socket.create_connection(peer, timeout=_CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        return str(getattr(error, "strerror", None) or error)
    return None


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Returns a socket's family and address, preferring IPv4. Raises `OSError` or `UnicodeError`."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0])
    return family, address


def _addresses_of(interface: str) -> list[str]:
    entries = sorted(psutil.net_if_addrs().get(interface, []), key=lambda entry: entry.family)
    addresses = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    return [address for address in addresses if not ipaddress.ip_address(address).is_link_local]


def _default_interfaces() -> list[str]:
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    except OSError:
        return []
    return [route[0] for route in routes if route[1] == route[7] == "00000000"]  # destination and mask
