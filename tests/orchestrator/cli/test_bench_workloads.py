"""`bench --trace` and `bench --agents`, against the real HTTP server and a scripted engine."""

import asyncio
import json
import re
import signal
import subprocess
from contextlib import closing
from dataclasses import fields

import pytest
import typer

from kimi_launch.orchestrator.bench.service import http_service
from kimi_launch.orchestrator.cli import app, main
from kimi_launch.orchestrator.cli.workload_options import WorkloadOptions
from kimi_launch.orchestrator.utils.http_client import ServerClient, server_url
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.service import Exchange
from tests.orchestrator.server.harness import EOS, HANG, served_model, serving, status_report, wait_until
from tests.orchestrator.workloads.stand_in import as_text, line
from tests.support.deployments.proxy import site_proxy
from tests.support.deployments.server import COMMAND

pytestmark = pytest.mark.slow

KEY = "open-sesame"
LINES = [line(0, 600, 4, [1, 2]), line(10, 5000, 4, list(range(10))), line(20, 700, 6, [1, 3])]
ROOM = 4 + 120  # the batch and the queue


@pytest.fixture(scope="module")
def server():
    with serving(served_model(max_queued=120, max_seq_len=2048), KEY) as api:
        yield api


@pytest.fixture
def backend(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.backend.play([1], [EOS, 3, 4], [5] * 2048, pause_s=0.01, cached_tokens=100)
    server.backend.report = status_report()
    return server.backend


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.jsonl").write_text(as_text(LINES))
    return tmp_path / "trace.jsonl"


@pytest.fixture
def bench(backend, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["bench", *map(str, arguments)])
        return stopped.value.code, *capsys.readouterr()

    return run


def loaded(backend):
    """Leaves out the probes for the vocabulary's size."""
    return [request for request in backend.requests if request.cache_salt]


def on_each_request(backend, monkeypatch, change):
    generate = backend.generate

    def changing(request):
        if request.cache_salt:
            change()
        return generate(request)

    monkeypatch.setattr(backend, "generate", changing)


def test_a_trace_is_replayed_and_reported(bench, backend, trace, tmp_path, monkeypatch):
    def count():
        backend.report["cache"]["device"]["hit_tokens"] += 75
        backend.report["cache"]["host"]["hit_tokens"] += 25
        backend.report["replicas"][0]["preemptions"] += 1

    on_each_request(backend, monkeypatch, count)
    status, table, progress = bench("--trace", trace, "--output", tmp_path / "out.json")
    assert (status, table.splitlines()[0]) == (0, "mini on TEP4: 3 requests of trace.jsonl, measured")
    assert "measuring: 100%" in progress
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["kind"], saved["preemptions"], saved["refused"]) == ("replay", 2, 1)
    assert [(each["prompt_tokens"], each["cached_tokens"], each["output_tokens"]) for each in saved["requests"]] == [
        (600, 100, 4),
        (5000, 0, 0),
        (700, 100, 6),
    ]
    assert saved["hit_rate_by_tier"] == pytest.approx({"device": 150 / 6300, "host": 50 / 6300})
    assert saved["output_tokens_per_s_per_gpu"] == pytest.approx(10 / 4 / saved["duration_s"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_each_run_has_one_salt_of_its_own_and_the_seeds_prompts(bench, backend, trace):
    for seed in (0, 0, 1):
        assert bench("--trace", trace, "--seed", seed, "--trace-lines", 3, "--pace", 2)[0] == 0
    requests = loaded(backend)
    salts = [request.cache_salt for request in requests]
    assert (salts[::2], len(set(salts))) == (salts[1::2], 3)
    first, again, other = ({tuple(each.prompt) for each in requests[at : at + 2]} for at in (0, 2, 4))
    assert first == again != other


def test_agents_send_back_the_ids_that_they_got(bench, backend):
    lengths = ["--system-tokens", 30, "--own-tokens", 0, "--tool-tokens", 10, "--answer-tokens", 4, "--sigma", 0]
    status, output, _ = bench("--agents", 1, *lengths, "--pause", 0.01, "--duration", 1, "--json")
    first, second = loaded(backend)[:2]
    assert second.prompt[:-10] == [*first.prompt, 1, EOS, 3, 4]
    saved = json.loads(output)
    assert (status, saved["workload"]["warm"], saved["workload"]["context_tokens"]) == (0, True, 2048)
    assert {each["output_tokens"] for each in saved["requests"]} == {4}


@pytest.mark.parametrize(("script", "reason"), [([[1], "rank 1 died"], "rank 1 died"), ([[1]], "did not have the")])
def test_failed_requests_are_counted(bench, backend, trace, script, reason):
    backend.play(*script)
    status, table, _ = bench("--trace", trace)
    assert (status, "1 refused, 2 failed" in table) == (1, True)
    assert re.search(f"2 not served: .*{reason}", table)


def test_a_server_that_counts_no_tiers_gives_none(bench, backend, trace):
    backend.report = {}
    saved = json.loads(bench("--trace", trace, "--json")[1])
    assert [saved[name] for name in ("hit_rate_by_tier", "preemptions", "output_tokens_per_s_per_gpu")] == [None] * 3
    assert saved["hit_rate"] == 200 / 6300


def test_over_a_hundred_requests_overlap_and_ctrl_c_reports_what_it_has(backend, trace, monkeypatch):
    trace.write_text(as_text([line(0, 10, 5, [number]) for number in range(ROOM + 3)]))
    on_each_request(backend, monkeypatch, lambda: setattr(backend, "script", [[1], HANG]))
    command = [*COMMAND, "bench", "--trace", trace, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(loaded(backend)) == ROOM)
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=20)
        finally:
            process.kill()
    saved = json.loads(output)
    assert (process.returncode, errors, saved["complete"]) == (1, "", False)
    assert (saved["unfinished"] + saved["refused"], saved["failed"]) == (ROOM + 3, 0)
    wait_until(lambda: len(backend.cancelled) == ROOM)


def send(url, session=None):
    async def main():
        exchange = Exchange(1, 0.0)
        with closing(ServerClient(server_url(url), KEY)) as client:
            async with http_service(client, 64, 64) as service:
                await service.send(exchange, [1], 2, session)
        return exchange

    return asyncio.run(main())


@pytest.mark.parametrize(("status", "refused"), [(400, True), (429, True), (503, False)])
def test_a_request_names_its_session_and_only_some_errors_are_refusals(status, refused):
    heads = []

    async def answer(reader, writer):
        heads.append((await reader.readuntil(b"}}")).decode())
        writer.write(b'HTTP/1.1 %d No\r\nContent-Length: 15\r\n\r\n{"error":"why"}' % status)
        writer.close()

    async def main():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as listener:
            return await asyncio.to_thread(send, f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", "agent-7")

    exchange = asyncio.run(main())
    assert (exchange.refused, exchange.error) == (refused, f"the server answered {status}: why")
    assert re.search(r"X-Session-ID: \w+-agent-7\r\n", heads[0])


def test_only_another_machine_is_reached_through_the_proxy(server, backend, monkeypatch):
    with site_proxy() as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        url = f"127.0.0.1:{server.port}"
        assert (send(url).output_tokens, proxy.requests) == (2, [])
        monkeypatch.setattr("kimi_launch.orchestrator.utils.http_client._is_this_machine", lambda _: False)
        assert "403" in send(url).error
        assert proxy.requests == [f"POST http://{url}/v1/completions HTTP/1.1"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--agents", 2, "--trace", "x"], 2, "not both"),
        (["--pace", 2], 2, "--pace: it goes only with --trace"),
        (["--trace", "x", "--duration", 2], 2, "--duration: it goes only with --agents"),
        (["--agents", 2, "--output-tokens", 128], 2, "agents take --answer-tokens"),
        (["--agents", 2, "--concurrency", 2], 2, "it is for a sweep"),
        (["--agents", 0], 2, "--agents"),
        (["--agents", 2, "--pause", "nan"], 2, "--pause"),
        (["--trace", "x", "--pace", 0], 2, "--pace"),
        (["--trace", "missing.jsonl"], 1, "cannot read the trace missing.jsonl"),
        (["--agents", 2, "--output", "/dev/null/out.json"], 1, "cannot write /dev/null/out.json"),
        (["--agents", 2, "--system-tokens", 4000], 1, "its context has 2,048"),
    ],
)
def test_refusals_come_before_any_load(bench, backend, arguments, status, words):
    code, _, errors = bench(*arguments)
    assert (code, loaded(backend)) == (status, [])
    assert words in errors


def test_the_help_gives_the_defaults_that_agents_have():
    agents = Agents(1)
    defaults = vars(agents) | vars(agents.shape(1 << 20))
    helps = {each.name: each.help for each in typer.main.get_command(app).commands["bench"].params}
    names = [each.name for each in fields(WorkloadOptions) if each.name in defaults and each.name != "seed"]
    assert len(names) == 9
    assert all(helps[name].endswith(f"[default: {defaults[name]:g}]") for name in names)


def test_a_sweep_prints_its_own_kind_of_json(bench):
    saved = json.loads(bench("--concurrency", 1, "--requests", 1, "--json")[1])
    assert (saved["format_version"], saved["kind"], len(saved["levels"])) == (1, "sweep", 1)
