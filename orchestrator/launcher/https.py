"""This module chooses the host in the URL of a server with TLS, since clients hold it against the certificate."""

import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from kimi_launch.orchestrator.utils.addresses import host_and_port, interface_of, is_loopback
from kimi_launch.orchestrator.utils.tls import Certificate

_NAMES_TRIED = 8  # Each may cost a look-up.


def https_urls(certificate: Certificate, url: str, local_url: str, warn: Callable[[str], None]) -> tuple[str, str]:
    """Returns the URLs for other machines and for this one, each with a host of the certificate that leads here."""
    host, local_host, port = urlsplit(url).hostname or "", urlsplit(local_url).hostname or "", urlsplit(url).port or 0

    def leads_here(address: str) -> bool:
        listens_everywhere = host != local_host
        return address == host or (listens_everywhere and not is_loopback(address) and bool(interface_of(address)))

    name = _name_for(certificate, host, leads_here)
    local_name = _name_for(certificate, local_host, local_host.__eq__) or name
    if name is None:
        warn(
            f"the certificate is for {', '.join(certificate.hosts[:_NAMES_TRIED]) or 'no host'}, which does not lead "
            f"to {host}; clients will refuse the printed URL, so reach the server by such a name, or get a "
            f"certificate with {host} in its subjectAltName"
        )
    return f"https://{host_and_port(name or host, port)}", f"https://{host_and_port(local_name or local_host, port)}"


def _name_for(certificate: Certificate, address: str, leads_here: Callable[[str], bool]) -> str | None:
    if certificate.is_valid_for(address):
        return address
    machine = socket.gethostname().partition(".")[0]
    for name in (each.replace("*", machine) for each in certificate.hosts[:_NAMES_TRIED]):
        if any(map(leads_here, _addresses_of(name))) and certificate.is_valid_for(name):
            return name
    return None


def _addresses_of(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []
