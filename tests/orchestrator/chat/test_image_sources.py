"""Fetching images, from servers of the test's own on loopback."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kimi_launch.orchestrator.chat.images import sources
from kimi_launch.orchestrator.chat.images.sources import BadImage, image_bytes

BODY = b"picture" * 100


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        path, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/absent": 404}.get(path, 200))
        if path in ("/to", "/loop"):
            self.send_header("Location", target or path)
        if path == "/short":
            self.send_header("Content-Length", len(BODY) + 1)
        self.end_headers()
        with suppress(OSError):
            for _ in range(100 if path == "/drip" else 0):
                self.wfile.write(b".")
                time.sleep(0.05)
            self.wfile.write(BODY)

    def log_message(self, *_):
        pass


@contextmanager
def running_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.name = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def listed():
    with running_host() as server:
        yield server


@pytest.fixture
def other():
    with running_host() as server:
        yield server


def test_a_listed_host_is_fetched_through_its_redirects(listed, other):
    for path in ("/a.png", "/to?/a.png", f"/to?{other.url}/a.png"):
        assert image_bytes(listed.url + path, [listed.name, other.name]) == BODY


def test_any_other_is_never_asked(listed, other):
    for url, hosts in [
        (other.url, []),
        (other.url, [listed.name]),
        (other.url, ["127.0.0.1"]),
        (f"http://{listed.name}@{other.name}/", [listed.name]),
        (f"{listed.url}/to?{other.url}", [listed.name]),
        (f"{listed.url}/to?//{other.name}", [listed.name]),
    ]:
        with pytest.raises(BadImage, match=r"server\.image_hosts"):
            image_bytes(url, hosts)
    assert not other.seen


def test_a_file_is_never_read(listed, tmp_path):
    (path := tmp_path / "a.png").write_bytes(BODY)
    for url in (str(path), path.as_uri(), f"{listed.url}/to?{path.as_uri()}"):
        with pytest.raises(BadImage, match=r"http\(s\)"):
            image_bytes(url, [listed.name])


def test_the_environment_lends_no_proxy_and_no_password(listed, other, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password made-up")
    for name, value in {"http_proxy": other.url, "no_proxy": "", "NETRC": str(tmp_path / "netrc")}.items():
        monkeypatch.setenv(name, value)
    assert image_bytes(listed.url, [listed.name]) == BODY
    assert not other.seen
    assert "Authorization" not in listed.seen[0]


@pytest.mark.parametrize(
    ("path", "limits", "reason"),
    [
        ("/absent", {}, "answered 404"),
        ("/loop", {}, "more than 5 times"),
        ("/short", {}, "failed"),
        ("/\0", {}, "not a valid URL"),
        ("/short", {"MAX_IMAGE_BYTES": len(BODY)}, "larger than"),
        ("/unannounced", {"MAX_IMAGE_BYTES": 100}, "larger than"),
        ("/drip", {"FETCH_TIMEOUT_S": 0.3}, "more than 0.3 s"),
    ],
)
def test_limits_and_failures(path, limits, reason, listed, monkeypatch):
    for name, value in limits.items():
        monkeypatch.setattr(sources, name, value)
    with pytest.raises(BadImage, match=reason):
        image_bytes(listed.url + path, [listed.name])
