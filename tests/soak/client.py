"""One HTTP exchange with a deadline, by a client that may read slowly or leave at any point."""

import json
import socket
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

DEADLINE_S = 120


@dataclass(frozen=True)
class Manner:
    """By default, that of a client which reads everything at once."""

    pause_s: float = 0  # before each read, for the first few
    share_sent: float = 1  # of the body; below 1, it then leaves
    patience_s: float | None = None  # after which it leaves


@dataclass
class Reply:
    began: float
    ended: float = 0
    paused_s: float = 0
    status: int | None = None
    body: bytes = b""
    left: bool = False
    broken: str | None = None  # why the exchange could not be finished

    def json(self):
        return json.loads(self.body)


PROMPT = Manner()
_PAUSES = 8


class Client:
    def __init__(self, url, key=None, deadline_s=DEADLINE_S, tls=None):
        self.url, self._deadline_s, self._tls = url, deadline_s, tls
        self.answered = []  # the path, id and status of each reply that began
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def with_key(self, key, deadline_s=DEADLINE_S):
        return Client(self.url, key, deadline_s, self._tls)

    def ask(self, path, body=None, manner=PROMPT, headers=()):
        """A POST of bytes or of JSON, or with no body a GET."""
        reply = Reply(time.monotonic())
        try:
            with closing(HTTPConnection(*self._address)) as connection:
                connection.sock = socket.socket()
                self._exchange(connection, path, body, manner, dict(headers), reply)
        except TimeoutError:
            reply.left = manner.patience_s is not None
            reply.broken = None if reply.left else f"it hung: no end within {self._deadline_s} s"
        except (OSError, HTTPException) as error:
            reply.broken = f"the connection broke: {error!r}"
        reply.ended = time.monotonic()
        return reply

    def _exchange(self, connection, path, body, manner, headers, reply):
        stream, pauses = connection.sock, _PAUSES if manner.pause_s else 0
        deadline = reply.began + (manner.patience_s or self._deadline_s)

        def keep_the_deadline():
            if (left_s := deadline + reply.paused_s - time.monotonic()) <= 0:
                raise TimeoutError
            stream.settimeout(left_s)

        if pauses:  # else loopback's buffers would take any reply whole, and the server would never have to wait
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        keep_the_deadline()
        stream.connect(self._address)
        if self._tls:
            stream = connection.sock = self._tls.wrap_socket(stream, server_hostname=self._address[0])
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        headers |= self._headers | {"Content-Length": str(len(data))}
        connection.request("GET" if body is None else "POST", path, data[: int(len(data) * manner.share_sent)], headers)
        if manner.share_sent < 1:
            reply.left = True
            return
        keep_the_deadline()
        with connection.getresponse() as response:
            reply.status = response.status
            self.answered.append((path, response.getheader("X-Request-Id"), response.status))
            while piece := response.read1(1024 if pauses else 65536):
                reply.body += piece
                if pauses:
                    time.sleep(manner.pause_s)
                    pauses, reply.paused_s = pauses - 1, reply.paused_s + manner.pause_s
                if not response.isclosed():
                    keep_the_deadline()
