"""HTTPS: the certificate's files, real clients, and the limits on connections."""

import json
import shutil
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from datetime import datetime
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from typer.testing import CliRunner

from kimi_launch import LaunchError
from kimi_launch.orchestrator.cli import app
from kimi_launch.orchestrator.cli.client import run_client
from kimi_launch.orchestrator.cli.welcome import welcome
from kimi_launch.orchestrator.controller import http_connections
from kimi_launch.orchestrator.controller.http_connections import ConnectionLimits
from kimi_launch.orchestrator.launcher.https import https_urls
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.keys_file import ApiKey
from kimi_launch.orchestrator.server.key_ring import KeyRing
from kimi_launch.orchestrator.utils.http_client import ServerClient, server_url
from kimi_launch.orchestrator.utils.tls import Certificate
from tests.orchestrator.server.harness import HANG, served_model, serving, wait_until
from tests.orchestrator.server.test_connections import HEALTH, connect, has_news, headers, request, until_closed
from tests.support.certificates import write_certificate

LAST_HEALTH = HEALTH.replace(b"Host", b"Connection: close\r\nHost")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def certificate(files):
    return Certificate(*files[:2])


@pytest.fixture(scope="module")
def api(certificate):
    with serving(served_model(max_seq_len=2**20), certificate=certificate) as api:
        yield api


@pytest.fixture(scope="module")
def impatient(certificate):
    limits = ConnectionLimits(timeout_s=0.5)
    with serving(served_model(max_seq_len=2**20), limits=limits, certificate=certificate) as api:
        yield api


@pytest.fixture
def secure(certificate):
    def secure(port, sent=b""):
        connection = certificate.client_context().wrap_socket(connect(port))
        connection.sendall(sent)
        return connection

    return secure


def test_files_that_cannot_serve_are_refused_with_the_way_out(files, tmp_path):
    def saved(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    cert, key, _ = files
    expired, its_key, _ = write_certificate(tmp_path, not_after=datetime(2020, 1, 1))
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    )
    lines = cert.read_bytes().splitlines(keepends=True)
    for pair, words in [
        ((tmp_path / "none", key), "cannot read server.tls.cert_file"),
        ((cert, tmp_path), "cannot read server.tls.key_file"),
        ((key, cert), "not swapped"),
        ((saved("der", ssl.PEM_cert_to_DER_cert(cert.read_text())), key), "openssl x509 -inform der"),
        ((cert, cert), "holds no PEM private key"),
        ((cert, its_key), "is not the key of"),
        ((cert, saved("locked", locked)), "is encrypted; decrypt it"),
        ((saved("cut", b"".join(lines[:2] + lines[4:])), key), "get a new pair"),
        ((expired, its_key), "has expired; get a new one"),
        ((saved("huge", bytes(2**21)), key), "limit of 1 MiB"),
    ]:
        with pytest.raises(LaunchError, match=words):
            Certificate(*pair)


def test_one_file_from_windows_may_hold_everything_and_its_key_stays_there(files, tmp_path):
    cert, key, authority = (path.read_text() for path in files)
    both = tmp_path / "both.pem"
    both.write_text(cert + authority + key, encoding="utf-8-sig", newline="\r\n")
    certificate = Certificate(both, both)
    assert certificate.hosts == ["127.0.0.1"]
    assert "PRIVATE" not in certificate.ca_bundle()


@pytest.mark.parametrize(
    ("hosts", "listening", "expected"),
    [
        (["127.0.0.1"], ("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "127.0.0.1")),
        (["localhost"], ("127.0.0.1", "127.0.0.1"), ("localhost", "localhost")),
        (["192.0.2.1"], ("192.0.2.1", "127.0.0.1"), ("192.0.2.1", "192.0.2.1")),
        (["localhost", "192.0.2.1"], ("192.0.2.1", "127.0.0.1"), ("192.0.2.1", "localhost")),
        (["192.0.2.2"], ("192.0.2.1", "127.0.0.1"), None),
    ],
)
def test_the_urls_have_a_host_that_the_certificate_names(tmp_path, hosts, listening, expected):
    certificate, warnings = Certificate(*write_certificate(tmp_path, *hosts)[:2]), []
    urls = https_urls(certificate, *(f"http://{host}:8" for host in listening), warnings.append)
    assert urls == tuple(f"https://{host}:8" for host in expected or listening)
    assert len(warnings) == (expected is None)


def test_tokens_are_written_directly_and_encrypted(api, monkeypatch):
    write, written = http_connections._TlsWriter.write, []
    monkeypatch.setattr(http_connections._TlsWriter, "write", lambda *both: written.append(write(*both)))
    api.backend.play(*(bytes([letter]) for letter in b"abcdefgh"), pause_s=0.01)
    assert "".join(event["choices"][0]["text"] for event in api.events()) == "abcdefgh"
    assert written


def test_a_client_that_leaves_aborts_its_request(api, secure):
    api.backend.play(b"a", HANG)
    with secure(api.port, request(stream=True)) as connection:
        connection.recv(1)
    wait_until(lambda: api.backend.cancelled)


def test_a_request_may_arrive_with_the_end_of_the_handshake(api, certificate):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = certificate.client_context().wrap_bio(incoming, outgoing)

    def exchange(operation):
        while True:
            try:
                return operation()
            except ssl.SSLWantReadError:
                connection.sendall(outgoing.read())
                incoming.write(connection.recv(2**16))

    with connect(api.port) as connection:
        exchange(client.do_handshake)
        client.write(HEALTH)
        assert exchange(client.read).startswith(b"HTTP/1.1 200")


def test_our_clients_say_how_to_trust_a_private_authority(api, files, monkeypatch):
    def health(scheme="https"):
        with closing(ServerClient(server_url(f"{scheme}://127.0.0.1:{api.port}"), None)) as client:
            return client.get("/health")

    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with pytest.raises(LaunchError, match="set SSL_CERT_FILE"):
        health()
    with pytest.raises(LaunchError, match="use https://"):
        health("http")
    for trusted in (files[0], files[2]):
        monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
        assert health() == {"status": "ok"}


def test_the_commands_work_with_tls_and_named_keys(certificate, files, monkeypatch):
    def run(key, *words):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        return CliRunner().invoke(app, [words[0], str(api.base_url), *words[1:]])

    monkeypatch.setenv("SSL_CERT_FILE", str(files[2]))
    with serving(served_model(), KeyRing("own", [ApiKey("alice", "hers")]), certificate=certificate) as api:
        assert run("hers", "status").exit_code == 0
        assert run("hers", "bench", "--requests=1", "--input-tokens=8", "--output-tokens=4").exit_code == 0
        assert api.backend.requests
        assert "needs an admin's key" in str(run("hers", "restart").exception)
        assert run("own", "restart").stdout == "restarted 1 instance\n"


def test_the_printed_line_and_a_command_reach_the_server(api, certificate, files, tmp_path, monkeypatch, capfd):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    monkeypatch.setenv("SSL_CERT_FILE", str(files[2]))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (ca_file := tmp_path / "the ca.pem").write_text(certificate.ca_bundle())
    url = str(api.base_url)
    places = {"url": url, "local_url": url, "node_address": "127.0.0.1", "dashboard_url": None, "run_dir": "run"}
    access = {"api_key": None, "api_key_file": None, "ca_file": ca_file}
    deployment = SimpleNamespace(recipe=read_recipe("mini"), max_seq_len=64, wait=time.sleep, **places, **access)
    api.backend.play(b"a")
    (curl,) = (line.split(maxsplit=1)[1] for line in welcome(deployment) if line.startswith("  try"))
    assert json.loads(subprocess.run(["bash", "-c", curl], capture_output=True, check=True).stdout)["choices"]
    ask = "import os, urllib.request as r; print(r.urlopen(os.environ['OPENAI_BASE_URL'] + '/models').status)"
    assert run_client([sys.executable, "-c", ask], deployment) == 0
    assert capfd.readouterr().out == "200\n"


@pytest.mark.parametrize("sent", [b"", b"\x16\x03\x01\x02\x00\x01", HEALTH], ids=["nothing", "half a hello", "HTTP"])
def test_a_handshake_that_does_not_end_is_dropped(impatient, sent):
    with connect(impatient.port, sent) as connection:
        assert b"HTTP" not in until_closed(connection)


def test_a_silent_client_is_told_why_it_is_dropped(impatient, secure):
    with secure(impatient.port, headers(100) + b"{") as connection:
        assert until_closed(connection).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_loses_its_reply(impatient, secure):
    impatient.backend.play(*[b"a" * 500] * 40, HANG)
    with secure(impatient.port, request(stream=True, max_tokens=10**5, logprobs=20)):
        wait_until(lambda: impatient.backend.cancelled)


def test_a_steady_reader_outlasts_the_timeout(impatient):
    impatient.backend.play(*[b"a" * 500] * 20)
    body = {"prompt": "Hi", "max_tokens": 10**4, "logprobs": 20}
    with impatient.stream("POST", "/v1/completions", json=body, headers={"Connection": "close"}) as reply:
        pieces = [time.sleep(0.02) or piece for piece in reply.iter_bytes(2**16)]
    assert len(pieces) > 30
    assert json.loads(b"".join(pieces))["usage"]["completion_tokens"] == 10**4


def test_handshakes_and_unanswered_closes_count_as_waiting_connections(certificate, secure, caplog):
    limits = ConnectionLimits(max_waiting=4)
    with serving(served_model(), limits=limits, certificate=certificate) as api, ExitStack() as stack:
        assert b"200 OK" in until_closed(stack.enter_context(secure(api.port, LAST_HEALTH)))
        silent = [stack.enter_context(connect(api.port)) for _ in range(4)]
        wait_until(lambda: "over 4 connections have no request" in caplog.text)
        assert not any(map(has_news, silent))
        assert api.complete().is_success
        assert [has_news(each) for each in silent] == [True, False, False, False]
