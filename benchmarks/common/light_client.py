"""This client streams over bare sockets and parses only after the timing, so it takes little from the server."""

import io
import json
import re
import selectors
import socket
import time
from collections.abc import Sequence
from http.client import HTTPResponse
from typing import Any

PATIENCE_S = 120

_LAST_CHUNK = b"\r\n0\r\n\r\n"


class Stream:
    def __init__(self, address: tuple[str, int], route: str, body: dict[str, Any], api_key: str | None = None) -> None:
        content = json.dumps(body | {"stream": True}).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: {address[0]}\r\nContent-Length: {len(content)}\r\nConnection: close\r\n"
        if api_key:
            head += f"Authorization: Bearer {api_key}\r\n"
        self._request = f"{head}\r\n".encode() + content
        self._received = bytearray()
        self._reads: list[tuple[float, int]] = []  # when, and the bytes received by then
        self.socket = socket.create_connection(address, timeout=PATIENCE_S)

    def send(self) -> None:
        self.socket.sendall(self._request)

    def read(self) -> bool:
        """Waits for more of the reply, and returns False once it has ended."""
        data = self.socket.recv(1 << 16)
        self._received += data
        self._reads.append((time.perf_counter(), len(self._received)))
        return bool(data) and not self._received.endswith(_LAST_CHUNK)

    def events(self) -> list[dict[str, Any]]:
        """Reads the events of a reply that has ended, and raises unless it succeeded."""
        self.socket.close()
        response = HTTPResponse(self)  # type: ignore[arg-type]
        response.begin()
        text = response.read().decode()
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {text}")
        # A server that has been silent for long sends a comment, which starts with a colon.
        events = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n")[:-2] if each[0] != ":"]
        if not text.endswith("data: [DONE]\n\n") or any("error" in event for event in events):
            raise RuntimeError(f"a stream failed: {text[-500:]}")
        return events

    def event_times(self) -> list[float]:
        """Returns when each of `events` arrived, by `time.perf_counter`."""
        starts = [found.start() for found in re.finditer(rb"data: \{", self._received)]
        return [next(when for when, size in self._reads if size > start) for start in starts]

    def makefile(self, _mode: str) -> io.BytesIO:
        """`HTTPResponse` asks nothing else of a socket."""
        return io.BytesIO(self._received)


def read_to_end(streams: Sequence[Stream]) -> None:
    """Take each chunk as it comes."""
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream.socket, selectors.EVENT_READ, stream)
        while selector.get_map():
            if not (ready := selector.select(PATIENCE_S)):
                raise TimeoutError(f"the server has sent nothing for {PATIENCE_S} s")
            for key, _ in ready:
                if not key.data.read():
                    selector.unregister(key.fileobj)
