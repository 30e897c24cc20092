"""Jobs on a real two-node Slurm. Four of them run, two at a time."""

import json
import re
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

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


@pytest.fixture
def slurm(tmp_path):
    with two_node_slurm(tmp_path / "slurm") as cluster:
        yield cluster


def log(slurm, job):
    path = slurm.folder / f"slurm-{job}.out"
    return path.read_text() if path.exists() else str(slurm.job(job))


def submit(slurm, *words, **options):
    return slurm.run("kimi-launch", "sbatch", "--submit", *words, **options).stdout.split()[-1]


def client_of(slurm, job):
    endpoint = slurm.folder / "runs" / job / "endpoint.json"
    until(lambda: endpoint.exists() or slurm.finished(job), 600, lambda: log(slurm, job))
    assert endpoint.exists(), log(slurm, job)
    return httpx.Client(base_url=json.loads(endpoint.read_text())["url"], timeout=120, trust_env=False)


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


def assert_nothing_is_left(slurm):
    until(lambda: not slurm.processes(), 10, slurm.processes)


@pytest.mark.whole_ray
def test_two_jobs_share_the_nodes_and_end_one_at_a_time(slurm, tmp_path):
    (tmp_path / "srun").write_text(SRUN_WITHOUT_PYXIS)
    (tmp_path / "srun").chmod(0o755)
    spread = ["mini", "--set=cluster.nodes=2"]
    staged = submit(slurm, *spread, "--set=pipeline_parallel_size=2", "--account=lab", "--partition=batch", "--time=20")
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
        assert answers_correctly(first)

        request = GOLDEN | {"max_tokens": len(CASE["greedy"]), "ignore_eos": True, "stream": True}
        with first.stream("POST", "/v1/completions", json=request) as stream:
            events = (line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: "))
            begun = next(events)
            ranks[0].suspend()  # until the SIGCONT that Slurm sends with its SIGTERM, so the answer cannot end first
            slurm.run("scancel", staged)
            *chunks, last = begun, *events
        assert last == "[DONE]"
        assert not [chunk for chunk in chunks if "error" in json.loads(chunk)], log(slurm, staged)
        tokens = [token for chunk in chunks for token in json.loads(chunk)["choices"][0]["token_ids"]]
        assert tokens == CASE["greedy"]
        ended = slurm.wait(staged)
        assert (ended["JobState"], ended["ExitCode"]) == ("CANCELLED", "0:0"), log(slurm, staged)
        assert answers_correctly(second)

    (slurm.folder / "go").touch()
    ended = slurm.wait(contained)
    assert (ended["JobState"], ended["ExitCode"]) == ("FAILED", "7:0"), log(slurm, contained)
    assert_nothing_is_left(slurm)
    kept = {path.name for path in (slurm.folder / "runs" / staged).iterdir()}
    assert {"recipe.yaml", "controller.log", *(f"rank-{rank}.log" for rank in range(4))} <= kept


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
