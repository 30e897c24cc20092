"""A recipe writes the address of a ZeroMQ socket as tcp://HOST:PORT."""

import re
from dataclasses import dataclass, replace

MAX_PORT = 65535

_FORM = re.compile(r"tcp://(\*|[A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:.]+\]):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    """An endpoint is the host and port of a ZeroMQ socket."""

    host: str  # "*" for every interface; an IPv6 address has no brackets
    port: int

    @staticmethod
    def parse(text: str) -> "Endpoint":
        match = _FORM.fullmatch(text)
        if not match or not 1 <= int(match[2]) <= MAX_PORT:
            raise ValueError(f"Input should be tcp://HOST:PORT, with a port from 1 to {MAX_PORT}")
        return Endpoint(match[1].strip("[]"), int(match[2]))

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if self.ipv6 else f"tcp://{self.host}:{self.port}"

    @property
    def ipv6(self) -> bool:
        return ":" in self.host

    @property
    def wildcard(self) -> bool:
        return self.host in ("*", "0.0.0.0", "::")

    def shifted(self, ports: int) -> "Endpoint":
        return replace(self, port=self.port + ports)

    def shares_interface(self, other: "Endpoint") -> bool:
        hosts = {self.host, other.host}
        return len(hosts) == 1 or hosts == {"localhost", "127.0.0.1"} or self.wildcard or other.wildcard
