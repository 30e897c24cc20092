"""The commands that are clients of a running server talk to it through this module. Each failure becomes one line."""

import ipaddress
import json
import os
import re
import socket
import ssl
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from kimi_launch.orchestrator.utils.addresses import interface_of
from kimi_launch.orchestrator.utils.api_key import read_api_key, sendable
from kimi_launch.workers.spec.errors import LaunchError

CONNECT_TIMEOUT_S = 10.0

# All of C0 and C1 but tab and newline; the overrides of text direction; halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RequestRefused(LaunchError):
    """The server answered with an error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: the error came inside a stream


def printable(text: str) -> str:
    """Removes what a terminal would act on. Each character is judged alone, so `text` may be cut anywhere."""
    return _CONTROL.sub("", text)


def server_url(given: str) -> httpx.URL:
    """Returns the server's root, from an address with or without a scheme and `/v1`. Raises `ValueError`."""
    given = given.strip()
    try:
        url = httpx.URL(given if "://" in given else f"http://{given}")
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
            raise httpx.InvalidURL(given)
    except (httpx.InvalidURL, UnicodeError):
        raise ValueError("give an address such as http://127.0.0.1:8000") from None
    if url.userinfo:
        raise ValueError("give the key in OPENAI_API_KEY or with --api-key-file, not in the address")
    path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return url.copy_with(path=path, query=None, fragment=None)


def client_key(file: Path | None) -> str | None:
    if file is not None:
        return read_api_key(file, "--api-key-file")
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return sendable(key, "OPENAI_API_KEY") if key else None


class ServerClient:
    """This is a client of the server's JSON routes and streams, whose methods raise `LaunchError`.

    By default it waits without a limit, since a long prompt or queue may take any time.
    """

    def __init__(
        self, url: httpx.URL, api_key: str | None, timeout_s: float | None = None, ca_file: Path | None = None
    ) -> None:
        """A launcher passes its deployment's `ca_file`. Other clients trust SSL_CERT_FILE or the public authorities."""
        self.url = url
        self.key_headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self.tls = ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
            self.tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As for curl, the server's own certificate will do.
            self._http = httpx.Client(
                verify=self.tls,
                base_url=url,
                headers=self.key_headers,
                timeout=httpx.Timeout(timeout_s, connect=CONNECT_TIMEOUT_S),
                # Given a transport, httpx ignores the proxy variables. A proxy's loopback is not ours.
                transport=httpx.HTTPTransport(verify=self.tls) if ca_file or _is_this_machine(url.host) else None,
            )
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise LaunchError(f"cannot use the environment's proxy or certificates: {one_line(error)}") from None

    def close(self) -> None:
        self._http.close()

    def get(self, path: str) -> dict[str, Any]:
        with self._request("GET", path) as response:
            return self._object(response.read())

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with self._request("POST", path, body) as response:
            return self._object(response.read())

    @contextmanager
    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Iterator[dict[str, Any]]]:
        """Gives the answer's events. Leaving the block early hangs up, which stops the generation."""
        with self._request("POST", path, body | {"stream": True}) as response:
            yield self._events(response)

    def _events(self, response: httpx.Response) -> Iterator[dict[str, Any]]:
        for line in _lines(response.iter_bytes()):
            field, _, data = line.partition(b":")
            if field != b"data":
                continue
            if data.strip() == b"[DONE]":
                return
            event = self._object(data)
            if event.get("error"):
                raise RequestRefused(f"the answer failed: {error_message(data)}")
            yield event
        raise LaunchError(f"{self.url} ended the answer before it was complete")

    @contextmanager
    def _request(self, method: str, path: str, body: dict[str, Any] | None = None) -> Iterator[httpx.Response]:
        content = None if body is None else json.dumps(body)
        response = None
        try:
            with self._http.stream(
                method, path, content=content, headers={"Content-Type": "application/json"}
            ) as response:
                if not response.is_success:
                    raise RequestRefused(self._refusal(response), response.status_code)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, UnicodeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise LaunchError(
                    f"cannot trust {self.url}: {one_line(error)}; use a host that its certificate names, "
                    "and for a private authority set SSL_CERT_FILE to that authority's certificate"
                ) from None
            reason = f"{one_line(error)}{_proxy_hint(self.url)}"
            raise LaunchError(f"cannot reach {self.url}: {reason}; is the server ready?") from None
        except httpx.HTTPError as error:
            hint = "; if it has TLS, use https://" if response is None and self.url.scheme == "http" else ""
            raise LaunchError(f"lost the connection to {self.url}: {one_line(error)}{hint}") from None

    def _refusal(self, response: httpx.Response) -> str:
        if response.status_code == 401:
            problem = "refused the API key" if "Authorization" in self._http.headers else "needs an API key"
            return f"{self.url} {problem}; set OPENAI_API_KEY or pass --api-key-file"
        reason = error_message(response.read()) or response.reason_phrase + _proxy_hint(self.url)
        return f"{response.url} answered {response.status_code}: {one_line(reason)}"

    def _object(self, data: bytes) -> dict[str, Any]:
        if (value := _json_object(data)) is None:
            raise LaunchError(f"{self.url} did not answer with a JSON object; is it the server's address?")
        return value


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost" or host == socket.gethostname().lower()
    return address.is_loopback or address.is_unspecified or interface_of(host) is not None


def proxy_for(url: httpx.URL) -> str | None:
    """Returns the proxy that requests for `url` go through, if any."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or _is_this_machine(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _proxy_hint(url: httpx.URL) -> str:
    """Returns the way past the proxy, if requests for `url` go through one."""
    if proxy_for(url) is None:
        return ""
    return f" (this went through your proxy; to go directly, add {url.host} to no_proxy)"


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits at newlines only. httpx's own reader also splits at U+2028 and the like, which JSON may hold raw."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
    yield rest


def _json_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def error_message(data: bytes) -> str:
    error = (_json_object(data) or {}).get("error") or ""
    return one_line(error.get("message", error) if isinstance(error, dict) else error)


def one_line(reason: object) -> str:
    return " ".join(printable(str(reason)).split())[:500]
