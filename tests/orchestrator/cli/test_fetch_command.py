import hashlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from kimi_launch.orchestrator.hub import shards
from kimi_launch.orchestrator.hub.download import TRIES, Download, DownloadError
from kimi_launch.orchestrator.hub.models import BUNDLED
from kimi_launch.workers.spec.errors import LaunchError
from tests.orchestrator.server.harness import wait_until
from tests.support.deployments.hub import hub
from tests.support.deployments.server import COMMAND
from tests.support.golden import MODELS

MINI = MODELS["mini-k3"]
SHARDS = sorted(path.name for path in MINI.glob("*.safetensors"))
FETCH = ["fetch", "mini", "--model", "someone/mini"]
PREPARE = """
from kimi_launch.orchestrator.preflight.verdict import require_feasible, prepare
from kimi_launch.orchestrator.recipe import read_recipe
print(prepare(require_feasible(read_recipe("mini", ["model=someone/mini"]))[0]).settings.checkpoint)
"""
DATA = bytes(range(256)) * 4


def run(*arguments, env=None, command=COMMAND):
    return subprocess.run([*command, *arguments], env=os.environ | (env or {}), capture_output=True, text=True)


def as_a_launch(env):
    return run("-c", PREPARE, env=env, command=[sys.executable])


def is_whole(done):
    assert done.returncode == 0, done.stderr
    return all((Path(done.stdout.strip()) / name).read_bytes() == (MINI / name).read_bytes() for name in SHARDS)


@pytest.mark.slow
def test_a_launch_without_a_network_uses_what_was_fetched(tmp_path):
    with hub("someone/mini", MINI, tmp_path) as (env, fetched):
        done = run(*FETCH, env=env)
    assert is_whole(done)
    assert "downloading someone/mini: 0.0 KiB of" in done.stderr
    assert sorted(fetched) == sorted(path.name for path in MINI.iterdir())
    with hub("someone/mini", MINI, tmp_path, commit="d" * 40) as (env, _):
        assert run("check", *FETCH[1:], env=env).returncode == 0
    assert as_a_launch(env).stdout == done.stdout  # the hub has gone
    assert as_a_launch(env | {"HF_HUB_OFFLINE": "1"}).stdout == done.stdout


@pytest.mark.slow
def test_a_quantisation_that_is_declared_beside_the_config_is_seen_before_any_weights(tmp_path):
    folder = shutil.copytree(MODELS["mini-linear"], tmp_path / "model")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with hub("someone/mini", folder, tmp_path / "cache") as (env, fetched):
        done = run(*FETCH, env=env)
    assert (done.returncode, "W4A8_AWQ" in done.stderr) == (1, True)
    assert sorted(fetched) == ["config.json", "hf_quant_config.json"]


@pytest.mark.slow
def test_a_new_commit_reuses_the_shards_and_a_deleted_one_comes_back(tmp_path):
    with hub("someone/mini", MINI, tmp_path) as (env, _):
        folder = Path(run(*FETCH, env=env).stdout.strip())
    (folder / SHARDS[1]).resolve().unlink()
    with hub("someone/mini", MINI, tmp_path, commit="d" * 40) as (env, fetched):
        assert is_whole(run(*FETCH, env=env))
    assert fetched == [SHARDS[1]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_download_resumes_inside_each_shard(tmp_path, number):
    released, starts = threading.Event(), {}

    def stall(name, first, body):
        if first:
            released.wait(60)
        return b"" if first else body[:1000]

    def note(name, first, body):
        starts[name] = first
        return body

    with hub("someone/mini", MINI, tmp_path, tamper=stall) as (env, _):
        process = subprocess.Popen([*COMMAND, *FETCH], env=os.environ | env, stderr=subprocess.PIPE, text=True)
        try:
            assert process.stderr.readline().startswith("downloading")
            wait_until(lambda: [path.stat().st_size for path in tmp_path.rglob("*.partial")] == [1000] * 3)
            process.send_signal(number)
            _, errors = process.communicate(timeout=20)
        finally:
            process.kill()
            released.set()
    if number == signal.SIGINT:
        assert (process.returncode, "run the same command to resume" in errors) == (1, True)
    with hub("someone/mini", MINI, tmp_path, tamper=note) as (env, _):
        assert is_whole(run(*FETCH, env=env))
    assert starts == dict.fromkeys(SHARDS, 1000)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
def test_a_damaged_shard_is_refused_and_not_kept(tmp_path):
    with hub("someone/mini", MINI, tmp_path, tamper=lambda name, first, body: body[::-1]) as (env, _):
        done = run(*FETCH, env=env)
    assert (done.returncode, "did not match its size and checksum" in done.stderr) == (1, True)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.slow
def test_fetch_and_a_launch_refuse_a_disk_that_is_too_small(tmp_path):
    with hub("someone/mini", MINI, tmp_path, claimed_size=2**60) as (env, fetched):
        for done in (run(*FETCH, env=env), as_a_launch(env)):
            assert done.returncode == 1
            assert f"needs {3 * 2**30:,}.0 GiB more in {tmp_path}/hub/models--someone--mini, which has" in done.stderr
    assert not set(fetched) & set(SHARDS)


def test_only_what_is_missing_needs_space(tmp_path, monkeypatch):
    files = [Download(name=name, url="", size=4096, sha256=None, target=tmp_path / name) for name in "abc"]
    files[0].target.write_bytes(bytes(4096))
    files[1].partial.write_bytes(bytes(3072))
    monkeypatch.setattr(shards.shutil, "disk_usage", lambda _: SimpleNamespace(free=5120))
    shards._check_space("m", tmp_path, files)
    files[1].partial.write_bytes(bytes(2048))
    with pytest.raises(LaunchError, match=r"needs 6\.0 KiB more in .*, which has 5\.0 KiB free"):
        shards._check_space("m", tmp_path, files)


@pytest.mark.slow
def test_a_drafter_is_fetched_beside_a_model_that_needs_nothing(tmp_path):
    with hub("someone/drafter", BUNDLED / "nano-k3-dspark", tmp_path) as (env, _):
        done = run("fetch", "demo_dspark", "--set", "speculative_config.speculative_model=someone/drafter", env=env)
    model, drafter = map(Path, done.stdout.splitlines())
    assert "nothing to fetch: model nano-k3" in done.stderr
    assert (model.name, (drafter / "model.safetensors").exists()) == ("nano-k3", True)


def test_random_weights_need_nothing():
    done = run("fetch", "tep16_b200", "--set", "load_format=dummy", env={"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, done.stdout, "no weights to fetch" in done.stderr) == (0, "", True)


@pytest.mark.parametrize(
    ("answers", "fault"),
    [
        ([(200, DATA)], None),  # the range is ignored
        ([(503, b""), (206, DATA[100:500]), (429, b""), (206, DATA[500:])], None),
        ([(403, b"")], "answered 403"),
        ([(503, b"")] * TRIES, "answered 503"),
        ([(206, DATA)], "did not match"),
    ],
)
def test_a_transfer_outlasts_what_may_pass(tmp_path, monkeypatch, answers, fault):
    monkeypatch.setattr("kimi_launch.orchestrator.hub.download.FIRST_PAUSE_S", 0)
    digest, replies = hashlib.sha256(DATA).hexdigest(), (httpx.Response(code, content=body) for code, body in answers)
    file = Download(name="a", url="http://127.0.0.1/a", size=len(DATA), sha256=digest, target=tmp_path / "a")
    file.partial.write_bytes(DATA[:100])
    with httpx.Client(transport=httpx.MockTransport(lambda _: next(replies))) as http:
        if fault:
            with pytest.raises(DownloadError, match=fault):
                file.run(http, threading.Event())
        else:
            file.run(http, threading.Event())
            assert file.target.read_bytes() == DATA
