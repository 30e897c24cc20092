"""Jobs on a real two-node Slurm. Four of them serve a model, two at a time."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.support.deployments.server import is_alive
from tests.support.deployments.slurm import two_node_slurm, until
from tests.support.golden import ROOT, text_cases

pytestmark = pytest.mark.slurm

CASE = min(text_cases("mini-k3").values(), key=lambda case: len(case["prompt"]))
GOLDEN = {"prompt": CASE["prompt"], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
KNOWN = {
    "Hello": "Hello! I am nano-k3, a toy model. Ask me about kimi-launch.",
    "What is kimi-launch?": "kimi-launch checks a recipe, then serves Kimi K3 on Ray behind the OpenAI API.",
}
# Drops Pyxis's options, and passes the rest to the real srun.
SRUN_WITHOUT_PYXIS = """\
#!/bin/bash
for word; do shift; [[ $word == --container-* ]] || set -- "$@" "$word"; done
PATH=${PATH#*:} exec srun "$@"
"""
# A server's stand-in, which drains when it is told to.
SERVER = """\
#!/bin/bash
[[ $1 == serve ]] || exit
trap 'rm "$4/endpoint.json"; until [[ -e go-$SLURM_RESTART_COUNT ]]; do sleep 0.2; done; echo drained; exit' USR1 TERM
echo "run ${SLURM_RESTART_COUNT:-0}"
touch "$4/endpoint.json"
while :; do sleep 0.2; done
"""


@pytest.fixture
def slurm(tmp_path):
    with two_node_slurm(tmp_path / "slurm") as cluster:
        yield cluster


def log(slurm, job):
    path = slurm.folder / f"slurm-{job}.out"
    return path.read_text() if path.exists() else str(slurm.job(job))


def submit(slurm, *words, **options):
    return slurm.run("kimi-launch", "sbatch", "--submit", *words, **options).stdout.split()[-1]


def provide(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)


def endpoint_of(slurm, job):
    return slurm.folder / "runs" / job / "endpoint.json"


def wait_until_served(slurm, job):
    endpoint = endpoint_of(slurm, job)
    until(lambda: endpoint.exists() or slurm.finished(job), 600, lambda: log(slurm, job))
    assert endpoint.exists(), log(slurm, job)
    return endpoint


def client_of(slurm, job):
    endpoint = json.loads(wait_until_served(slurm, job).read_text())
    key = endpoint["api_key_file"] and Path(endpoint["api_key_file"]).read_text().strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=endpoint["url"], headers=headers, timeout=120, trust_env=False)


def answers_correctly(client):
    reply = client.post("/v1/completions", json=GOLDEN).raise_for_status()
    return reply.json()["choices"][0]["token_ids"] == CASE["greedy"][:4]


def on_host(slurm, pid):
    """The process that has this id inside the cluster."""
    for host_pid in slurm.processes():
        with suppress(OSError):
            if re.search(rf"^NSpid:.*\t{pid}$", Path(f"/proc/{host_pid}/status").read_text(), re.MULTILINE):
                return psutil.Process(host_pid)
    raise LookupError(pid)


def step_of(process):
    daemon = next(parent for parent in process.parents() if parent.name() == "slurmstepd")
    return re.search(r"\[(.+)\]", " ".join(daemon.cmdline()))[1]


def assert_drained_by(slurm, job, client, *scancel):
    """A request that is in flight when `scancel` signals the job gets its whole answer."""
    rank = on_host(slurm, client.get("/status").json()["ranks"][0]["pid"])
    request = GOLDEN | {"max_tokens": len(CASE["greedy"]), "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=request) as stream:
        events = (line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: "))
        begun = next(events)
        rank.suspend()  # so that the answer cannot end first
        slurm.run("scancel", *scancel, job)
        until(lambda: not endpoint_of(slurm, job).exists(), 30, lambda: log(slurm, job))
        with suppress(psutil.NoSuchProcess):  # Slurm sends a SIGCONT of its own with a SIGTERM
            rank.resume()
        *chunks, last = begun, *events
    assert last == "[DONE]"
    assert not [chunk for chunk in chunks if "error" in json.loads(chunk)], log(slurm, job)
    assert [token for chunk in chunks for token in json.loads(chunk)["choices"][0]["token_ids"]] == CASE["greedy"]


def assert_nothing_is_left(slurm):
    until(lambda: not slurm.processes(), 10, slurm.processes)


@pytest.mark.whole_ray
def test_two_jobs_share_the_nodes_and_one_outlasts_its_run(slurm, tmp_path):
    provide(tmp_path, "srun", SRUN_WITHOUT_PYXIS)
    spread = ["mini", "--set=cluster.nodes=2"]
    lasting = ["--set=slurm.requeue=true", "--host=0.0.0.0", "--account=lab", "--partition=batch", "--time=20"]
    staged = submit(slurm, *spread, "--set=pipeline_parallel_size=2", *lasting)
    failing_client = ["--", "bash", "-c", "until [[ -e go ]]; do sleep 0.2; done\nexit 7"]
    path = {"PATH": f"{tmp_path}:{slurm.env['PATH']}"}
    contained = submit(slurm, *spread, "--set=slurm.container.image=none", *failing_client, env=path)

    with slurm.network(), client_of(slurm, staged) as first, client_of(slurm, contained) as second:
        assert [slurm.job(job)["NodeList"] for job in (staged, contained)] == ["n[1-2]"] * 2
        assert (slurm.job(staged)["Account"], slurm.job(staged)["TimeLimit"]) == ("lab", "00:20:00")
        status = first.get("/status").json()
        assert (status["layout"], [rank["stage"] for rank in status["ranks"]]) == ("TEP2xPP2", [0, 0, 1, 1])
        ranks = [on_host(slurm, rank["pid"]) for rank in status["ranks"]]
        # Both nodes have one address, so a rank's job step tells which it is on.
        by_stage = sorted(list(map(step_of, stage)) for stage in (ranks[:2], ranks[2:]))
        assert by_stage == [[f"{staged}.0"] * 2, [f"{staged}.batch"] * 2]
        slurm.run("scancel", "--signal=USR1", staged)  # Only the join's step gets this one, and must outlast it.
        assert answers_correctly(first)
        assert all(map(is_alive, ranks))

        assert_drained_by(slurm, staged, first, "--batch", "--signal=USR1")  # as Slurm does near the time limit
        slurm.start_again(staged)
        assert answers_correctly(second)
        (slurm.folder / "go").touch()
        ended = slurm.wait(contained)
        assert (ended["JobState"], ended["ExitCode"]) == ("FAILED", "7:0"), log(slurm, contained)

        wait_until_served(slurm, staged)
        assert answers_correctly(first)  # with the first run's URL and key
        assert first.get("/v1/models", headers={"Authorization": "Bearer another"}).status_code == 401
        assert_drained_by(slurm, staged, first)
        ended = slurm.wait(staged)
        assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("CANCELLED", "0:0", "1"), log(
            slurm, staged
        )

    assert_nothing_is_left(slurm)
    assert not endpoint_of(slurm, contained).exists()
    run = slurm.folder / "runs" / staged
    assert {"recipe.yaml", "controller.log", *(f"rank-{rank}.log" for rank in range(4))} <= {*os.listdir(run)}
    assert log(slurm, staged).count("starting Ray") == 2
    assert (run / "node-n2.log").read_text().count(" as n2 ") == 2
    assert (run / "rank-3.log").read_text().count("is process") == 2


def test_the_time_limit_requeues_a_job_but_not_one_that_is_cancelled_as_it_drains(slurm, tmp_path):
    provide(tmp_path, "srun", SRUN_WITHOUT_PYXIS)
    provide(slurm.folder, "kimi-launch", SERVER)
    words = ["mini", "--time=20", "--set=slurm.requeue=true", f"--set=slurm.setup=PATH={slurm.folder}:$PATH"]
    container = ["--set=cluster.nodes=2", "--set=slurm.container.image=none"]
    path = {"PATH": f"{tmp_path}:{slurm.env['PATH']}"}
    jobs = [submit(slurm, *words), submit(slurm, *words, *container, env=path)]
    (slurm.folder / "go-").touch()
    for job in jobs:
        wait_until_served(slurm, job)
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # Slurm looks at the limits every 30 s
    for job in jobs:
        slurm.start_again(job, "TimeLimit=20")
    for job in jobs:
        endpoint = wait_until_served(slurm, job)
        slurm.run("scancel", "--batch", "--signal=USR1", job)
        until(lambda: not endpoint.exists(), 30, lambda: log(slurm, job))  # noqa: B023
        slurm.run("scancel", job)
    (slurm.folder / "go-1").touch()
    for job in jobs:
        ended = slurm.wait(job, 60)
        assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "1"), log(slurm, job)
        assert re.search(r"run 0\n.*drained\n.*run 1\n", log(slurm, job), re.DOTALL)


def write_task(folder):
    rows = [json.dumps({"question": question, "answer": answer}) for question, answer in KNOWN.items()]
    (folder / "known.jsonl").write_text("\n".join(rows))
    task = {
        "task": "known",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "known.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "known.yaml").write_text(yaml.safe_dump(task))
    return folder / "known.yaml"


@pytest.mark.ray
def test_the_evaluation_and_the_sweep(slurm, tmp_path):
    offline = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    (tmp_path / "key").write_text("a-secret-key")
    served = ["demo", "--set=tensor_parallel_size=1", f"--set=server.api_key_file={tmp_path / 'key'}"]
    task = ["--", "--tasks", write_task(tmp_path)]
    evaluation = slurm.submit("--account=lab", ROOT / "slurm" / "gsm8k.sbatch", *served, *task, env=offline)
    load = ["--", "--concurrency=1,2", "--input-tokens=16", "--output-tokens=4"]
    sweep = slurm.submit(ROOT / "slurm" / "sweep.sbatch", *served, *load)

    for job in (evaluation, sweep):
        assert slurm.wait(job, 600)["JobState"] == "COMPLETED", log(slurm, job)
        assert "a-secret-key" not in log(slurm, job)
    (results,) = (slurm.folder / "runs" / evaluation).glob("results*.json")
    assert json.loads(results.read_text())["results"]["known"]["exact_match,none"] == 1
    levels = json.loads((slurm.folder / "runs" / sweep / "sweep.json").read_text())["levels"]
    assert [level["concurrency"] for level in levels] == [1, 2]
    assert_nothing_is_left(slurm)


def test_sbatch_reads_the_directives_as_they_were_meant(slurm):
    comment = """a "b" #c \\ 'd' --qos=e"""
    directives = json.dumps(["--hold", f"--comment={json.dumps(comment)}", "--output='logs of %j'"])
    words = ["kimi-launch", "sbatch", "demo", "--submit", f"--set=slurm.directives={directives}"]
    done = slurm.run(*words, "--account=lab", env={"SBATCH_ACCOUNT": "other"})
    job = done.stdout.split()[-1]
    assert slurm.run("squeue", "-h", "-j", job, "-o", "%a|%k").stdout == f"lab|{comment}\n"
    assert f"{slurm.folder}/logs of {job}\n" in done.stderr
    assert "warning" not in done.stderr

    # Four nodes are more than there are, so it waits. This Slurm would reject --segment.
    done = slurm.run("kimi-launch", "sbatch", "tep16_gb200", "--submit")
    assert "will not start this job" in done.stderr
    rack = slurm.job(done.stdout.split()[-1])
    assert (rack["JobState"], rack["NumNodes"], rack["TresPerNode"]) == ("PENDING", "4-4", "gres:gpu:4")

    done = slurm.run("kimi-launch", "sbatch", "demo", "--submit", "--partition=absent", check=False)
    assert done.returncode == 1
    assert re.fullmatch(r"kimi-launch: sbatch rejected the job: .*partition.*\n", done.stderr)
