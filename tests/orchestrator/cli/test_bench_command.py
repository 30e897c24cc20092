import json
import signal
import subprocess

import pytest

from kimi_launch.orchestrator.bench.figures import Spread, summarise
from kimi_launch.orchestrator.bench.plot import draw
from kimi_launch.orchestrator.bench.report import BenchReport
from kimi_launch.orchestrator.bench.target import Target
from kimi_launch.orchestrator.bench.users import Exchange
from kimi_launch.orchestrator.cli import main
from tests.orchestrator.server.harness import EOS, HANG, served_model, serving, wait_until
from tests.support.deployments.server import COMMAND

pytestmark = pytest.mark.slow

KEY = "open-sesame"
SIZES = ["--input-tokens", "20", "--output-tokens", "6"]
ANSWER = [[1], [EOS, 3, 4], [5, 6, 7]]


@pytest.fixture(scope="module")
def server():
    async def status():
        return {"layout": "TEP2", "ranks": [{"rank": 0}, {"rank": 1}]}

    with serving(served_model(), KEY) as api:
        api.backend.status = status
        yield api


@pytest.fixture
def backend(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.backend.play(*ANSWER)
    return server.backend


@pytest.fixture
def bench(backend, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["bench", *SIZES, *map(str, arguments)])
        return stopped.value.code, *capsys.readouterr()

    return run


def full_sized(backend):
    return [request for request in backend.requests if len(request.prompt) == 20]


def replace_script(backend, monkeypatch, script_for):
    """`script_for` takes the count of full-sized requests so far, the warm-up's included."""
    generate = backend.generate

    def scripted(request):
        backend.script = script_for(len(full_sized(backend)))
        return generate(request)

    monkeypatch.setattr(backend, "generate", scripted)


def test_a_sweep_prints_a_table_and_writes_json(bench, backend, tmp_path):
    status, table, progress = bench("--concurrency", "1,4", "--requests", 3, "--output", tmp_path / "out.json")
    assert status == 0
    assert table.splitlines()[0] == "mini on TEP2: 20 tokens in, 6 out"
    assert [line.split()[:3] for line in table.splitlines()[3:]] == [["1", "3", "0"], ["4", "4", "0"]]
    assert "concurrency 4: 4 requests" in progress
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["format_version"], saved["complete"], saved["server"]["gpus"]) == (1, True, 2)
    assert [level["output_tokens"] for level in saved["levels"]] == [18, 24]
    assert all(level["tokens_per_s_per_gpu"] == level["tokens_per_s"] / 2 for level in saved["levels"])
    assert len(full_sized(backend)) == 1 + 3 + 4
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "mark"), [("plot.svg", b"<svg"), ("plot.PDF", b"%PDF")])
def test_a_named_plot_replaces_the_default_one(bench, tmp_path, name, mark):
    assert bench("--concurrency", 1, "--output", tmp_path / "out.json", "--plot", tmp_path / name)[0] == 0
    assert mark in (tmp_path / name).read_bytes()[:300]
    assert {path.name for path in tmp_path.iterdir()} == {"out.json", name}


def test_a_sweep_that_fails_at_once_leaves_plots_alone(bench, backend, tmp_path):
    backend.play("rank 1 died")
    (tmp_path / "old.png").write_text("earlier")
    assert [bench("--plot", tmp_path / name)[0] for name in ("old.png", "new.png")] == [1, 1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_plot_shows_each_level_and_keeps_names_as_text():
    def level(users, gap_s):
        return summarise([Exchange(0.0, [(0.5, 1), (0.5 + gap_s, 1)], ended=1.0)] * users, users, gpus=2)

    failed = summarise([Exchange(0.0, ended=1.0, error="lost")], 16, gpus=2)
    server = Target(url="", model=r"$\nonsense{$ 月", max_model_len=64, layout="TEP2", gpus=2)
    levels = [level(4, 0.25), failed, level(1, 0.125)]
    figure = draw(BenchReport(server=server, input_tokens=20, output_tokens=2, seed=0, complete=True, levels=levels))
    trade_off, first, between = figure.axes
    assert trade_off.lines[0].get_xydata().tolist() == [[8, 1], [4, 4]]
    assert [label.get_text() for label in trade_off.texts] == ["1", "4"]
    assert first.lines[0].get_xydata().tolist() == [[1, 500], [4, 500]]
    assert between.lines[0].get_xydata().tolist() == [[1, 125], [4, 250]]
    assert figure.get_suptitle().endswith("(1 of 6 requests failed)")
    with pytest.warns(UserWarning, match="missing from font"):
        figure.draw_without_rendering()  # as a formula, the name would raise


def test_prompts_follow_the_seed_and_cannot_hit_the_cache(bench, backend):
    runs = []
    for seed in (0, 0, 1):
        backend.play(*ANSWER)
        assert bench("--concurrency", "1,1", "--seed", seed)[0] == 0
        runs.append(full_sized(backend))
    first, again, other = ([request.prompt for request in run] for run in runs)
    assert first == again != other
    assert len({prompt[0] for prompt in first}) == len(first)
    assert 256 <= max(map(max, first)) < 512
    assert len({request.cache_salt for run in runs for request in run}) == 3 * len(first)


def test_a_chunk_shares_its_wait_among_its_tokens():
    answered = Exchange(10.0, [(11.0, 2), (14.0, 3), (15.0, 1)], ended=15.0)
    level = summarise([answered, Exchange(10.0, [(10.1, 1)], ended=16.0, error="lost")], 2, gpus=4)
    assert (level.time_to_first_token_s, level.time_between_tokens_s) == (Spread(1, 1), Spread(1, 1))
    assert (level.tokens_per_s_per_user, level.tokens_per_s, level.tokens_per_s_per_gpu) == (1, 1, 0.25)
    assert (level.failed, level.errors) == (1, {"lost": 1})


def test_answers_of_one_token_have_no_time_between_tokens(bench, tmp_path):
    status, table, _ = bench("--concurrency", 1, "--output-tokens", 1, "--plot", tmp_path / "plot.png")
    assert (status, table.splitlines()[3].split()[5:8]) == (0, ["-"] * 3)


@pytest.mark.parametrize(("script", "reason"), [([[1], "rank 1 died"], "rank 1 died"), ([[1]], "had 1 of 6 tokens")])
def test_failed_requests_are_counted(bench, backend, monkeypatch, script, reason):
    replace_script(backend, monkeypatch, lambda seen: script if seen in (2, 3) else ANSWER)
    status, table, _ = bench("--concurrency", 1)
    assert (status, table.splitlines()[3].split()[:3]) == (1, ["1", "4", "2"])
    assert reason in table


def test_users_overlap_and_an_interruption_keeps_the_finished_levels(backend, monkeypatch, tmp_path):
    replace_script(backend, monkeypatch, lambda seen: [HANG] if seen >= 5 else ANSWER)
    command = [*COMMAND, "bench", *SIZES, "--concurrency", "1,3", "--output", tmp_path / "out.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == "warming up\n"
            wait_until(lambda: len(full_sized(backend)) == 5 + 3)
            process.send_signal(signal.SIGTERM)
            _, errors = process.communicate(timeout=20)
        finally:
            process.kill()
    assert process.returncode == 1
    assert errors.endswith("the sweep was interrupted\n")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["complete"], len(saved["levels"]), len(full_sized(backend))) == (False, 1, 8)
    assert (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--input-tokens", 59], 1, "make 65 tokens, and the server's max_model_len is 64"),
        (["--output", "/dev/null/out.json"], 1, "cannot write /dev/null/out.json"),
        (["--plot", "/dev/null/out.png"], 1, "cannot write /dev/null/out.png"),
        (["--plot", "out.gif"], 2, ".png, .svg, .pdf"),
        (["--plot", "out.png", "--output", "./out.png"], 2, "would overwrite --output"),
        (["ftp://127.0.0.1"], 2, "give an address"),
        *((["--concurrency", text], 2, "such as 1,4,16") for text in ("", "0", "1,,2", "-1", "two", "5000")),
    ],
)
def test_refusals_come_before_any_load(bench, backend, arguments, status, words):
    code, _, errors = bench(*arguments)
    assert (code, backend.requests) == (status, [])
    assert words in errors


def test_the_address_and_the_key_may_be_arguments(bench, server, monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("OPENAI_API_KEY")
    (tmp_path / "key").write_text(KEY)
    (tmp_path / "key").chmod(0o600)
    assert bench()[0] == 2
    assert "needs an API key" in bench(f"127.0.0.1:{server.port}")[2]
    assert bench(f"127.0.0.1:{server.port}", "--api-key-file", tmp_path / "key", "--input-tokens", 58)[0] == 0
