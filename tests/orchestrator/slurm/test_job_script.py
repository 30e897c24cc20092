"""`kimi-launch sbatch`, with stand-ins for Slurm's commands. Its scripts are run by bash."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from kimi_launch import check
from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.reading import shipped_recipes
from tests.support.certificates import write_certificate
from tests.support.golden import MODELS, ROOT

AWKWARD = ["", "two words", "it's", '"$(touch made)"', "`touch made`; *", "a\n#PBS -l x\r\\n'", "é\u2028", "\udcff"]
RECORD = 'printf "%s\\0" "$PWD" "$GREETING" "$@" >"$CALLS/$(basename "$0").$$"'

# A server's stand-in. It has the job's script signalled, as Slurm would, once the script is waiting for it.
SERVER = """\
serve() { : >runs/7/endpoint.json; }
receive() {
    trap 'rm -f runs/7/endpoint.json; echo drained; exit 0' $1
    until [[ $(</proc/$PPID/stat) == *") S "* ]]; do :; done
    kill -$1 $PPID
    while ((SECONDS < 60)); do :; done
}"""


class Site:
    """A working folder, and a PATH that has no Slurm."""

    def __init__(self, root, capfd):
        self.root, self._capfd = root, capfd
        self.bin, self.folder, self.records = root / "bin", root / "it's a $(folder) #1", root / "calls"
        for folder in (self.bin, self.folder, self.records):
            folder.mkdir()
        for name in ("bash", "cat", "mkdir", "rm", "basename"):
            (self.bin / name).symlink_to(shutil.which(name))

    def provide(self, name, body=RECORD):
        (self.bin / name).write_text(f"#!{self.bin}/bash\n{body}\n")
        (self.bin / name).chmod(0o755)

    def sbatch(self, *words, **keys):
        """Exit status, stdout and stderr. `keys` are the recipe's `slurm` keys."""
        sets = [f"--set=slurm.{key}={json.dumps(value)}" for key, value in keys.items()]
        with pytest.raises(SystemExit) as exit:
            main(["sbatch", *sets, *map(str, words)])
        return exit.value.code, *self._capfd.readouterr()

    def script(self, *words, **keys):
        status, script, messages = self.sbatch(*words, **keys)
        assert status == 0, messages
        return script

    def directives(self, *words, **keys):
        lines = self.script(*words, **keys).splitlines()
        return dict(line.removeprefix("#SBATCH --").partition("=")[::2] for line in lines if line.startswith("#SBATCH"))

    def run(self, script, *words):
        """As job 7 on node n1, submitted from another folder."""
        env = os.environ | {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}
        (self.root / "job").write_text(script)
        return subprocess.run(["bash", "job", *words], cwd=self.root, env=env, capture_output=True, text=True)

    def calls(self, name):
        """Of each call: the working folder, $GREETING and the arguments."""
        return [os.fsdecode(file.read_bytes()).split("\0")[:-1] for file in self.records.glob(f"{name}.*")]


@pytest.fixture
def site(tmp_path, monkeypatch, capfd):
    site = Site(tmp_path, capfd)
    monkeypatch.setenv("PATH", str(site.bin))
    monkeypatch.setenv("CALLS", str(site.records))
    monkeypatch.chdir(site.folder)
    return site


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_job_holds_what_was_checked_and_asks_for_room_for_it(site, name):
    report, asked = check(name), site.directives(name)
    assert int(asked["nodes"]) == report.nodes
    assert int(asked.get("gpus-per-node", 0)) * report.nodes == (0 if report.gpu == "cpu" else report.ranks)
    assert (asked["mem"] == "0") == ("exclusive" in asked)
    shared = site.directives(name, directives=["--oversubscribe"])
    assert report.host_memory.needed_bytes <= int(shared["mem"][:-1]) * 2**20 <= report.host_memory.capacity_bytes
    assert ("exclusive" in asked) == (name.removeprefix("k31_").startswith(("tep", "dep", "dp", "4x", "pd")))

    assert site.run(site.script(name, setup="exit")).returncode == 0
    submitted = read_recipe(site.folder / "runs" / "7" / "submitted.yaml")
    assert submitted == read_recipe(name, ["server.port=0", "slurm.setup=exit"])


def test_the_host_cache_counts_towards_the_memory(site):
    sizes = (f"--set=kv_cache_config.host_cache_size={n}GiB" for n in (0, 10))
    plain, cached = (site.directives("tep16_b200", size, directives=["--oversubscribe"]) for size in sizes)
    assert int(cached["mem"][:-1]) - int(plain["mem"][:-1]) == 8 * 10 * 1024


@pytest.mark.parametrize(
    ("name", "directive", "memory"),
    [("demo", "--exclusive", "0"), ("tep16_b200", "--mem=900G", "900G"), ("tep16_b200", "--exclusive=user", r"\d+M")],
)
def test_only_a_job_with_its_nodes_to_itself_asks_for_all_their_memory(site, name, directive, memory):
    assert re.fullmatch(memory, site.directives(name, directives=[directive])["mem"])


def test_flags_outrank_keys_and_directives_outrank_what_is_derived(site):
    directives = ["--account=c", "#SBATCH --mem-per-gpu 9G", "--gres=gpu:b200:8", "--job-name='a #b'", "--requeue"]
    asked = site.directives("tep16_b200", "--account=a", "--time=2-12", account="b", qos="q", directives=directives)
    expected = {"account": "a", "time": "2-12", "qos": "q", "mem-per-gpu": "9G", "job-name": '"a #b"', "requeue": ""}
    assert expected.items() <= asked.items()
    assert not {"mem", "gpus-per-node", "partition"} & asked.keys()


@pytest.mark.parametrize("words", [["--port=8000"], ["--set=server.port=8000"]])
def test_a_chosen_port_is_kept(site, words):
    assert "port: 8000" in site.script("demo", *words)


def test_a_segment_needs_racks_and_a_slurm_that_has_the_option(site):
    site.provide("sbatch", "[[ $1 == --help ]] && echo '  --nodes=N'")
    assert "segment" not in site.directives("tep16_gb200")
    assert "several racks" in site.sbatch("tep16_gb200")[2]
    site.provide("sbatch", "echo '  --segment=SIZE'")
    assert site.directives("tep16_gb200")["segment"] == "4"
    assert site.directives("tep16_gb200", "--set=tensor_parallel_size=32", "--set=cluster.nodes=32")["segment"] == "16"
    three_stages = "--set=tensor_parallel_size=32", "--set=pipeline_parallel_size=3"
    assert [site.directives("tep16_gb200", *three_stages)[key] for key in ("nodes", "segment")] == ["24", "8"]
    assert "segment" not in site.directives("tep16_b200")


@pytest.mark.parametrize(
    ("overrides", "nodes", "segment"),
    [
        (["instances=4"], "16", "16"),
        (["instances=6"], "24", "12"),
        (["instances=9"], "36", "12"),  # 18 would cut an instance in two
        (["disaggregation={prefill: {pipeline_parallel_size: 2}, decode: {instances: 4}}"], "24", "12"),
    ],
)
def test_a_job_has_all_instances_and_a_segment_cuts_none(site, overrides, nodes, segment):
    site.provide("sbatch", "echo '  --segment=SIZE'")
    directives = site.directives("tep16_gb200", *(f"--set={each}" for each in overrides))
    assert (directives["nodes"], directives["segment"]) == (nodes, segment)


def test_weights_that_are_not_all_in_the_cache_get_a_warning(site, monkeypatch):
    def warned(*words):
        return "kimi-launch fetch" in site.sbatch("tep16_b200", *words)[2]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(site.root))
    assert warned()
    assert not warned("--set=load_format=dummy")
    repository = site.root / "models--moonshotai--Kimi-K3"
    snapshot = shutil.copytree(MODELS["mini-k3"], repository / "snapshots" / "c")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c")
    assert not warned()
    max(snapshot.glob("*.safetensors")).unlink()
    assert warned()


def test_paths_and_commands_arrive_as_they_were_given(site, monkeypatch):
    site.provide("a python")
    monkeypatch.setattr(sys, "executable", str(site.bin / "a python"))
    (site.folder / "my model").symlink_to(MODELS["mini-k3"])
    (site.folder / "key").write_text("the-secret")
    name = "x\nRECIPE\n#PBS $(touch made)"
    sets = ["--set=server.api_key_file=key", f"--set=server.served_model_name={json.dumps(name)}"]
    (site.folder / "keys").write_text("- {name: a, key: the-secret}")
    cert, key, _ = write_certificate(site.folder)
    sets += ["--set=server.api_keys_file=keys", f"--set=server.tls={{cert_file: {cert.name}, key_file: {key.name}}}"]
    script = site.script("mini", "--model=my model", "--run-dir=-a\n$run", *sets, "--", *AWKWARD)
    assert "the-secret" not in script
    assert not any(line.startswith("#") for line in script.partition("set -e")[2].splitlines())

    assert site.run(script).returncode == 0
    run = site.folder / "-a\n$run"
    serve = ["serve", str(run / "submitted.yaml"), "--run-dir", str(run), "--", *AWKWARD]
    assert site.calls("a python") == [[str(site.folder), "", "-P", "-m", "kimi_launch", *serve]]
    recipe = read_recipe(run / "submitted.yaml")
    assert (recipe.model, recipe.server.api_key_file) == (str(site.folder / "my model"), str(site.folder / "key"))
    assert recipe.server.served_model_name == name
    assert recipe.server.api_keys_file == str(site.folder / "keys")
    assert (recipe.server.tls.cert_file, recipe.server.tls.key_file) == (str(cert), str(key))


def test_the_setup_supplies_the_program_or_fails_the_job(site):
    assert site.run(site.script("demo", setup="(exit 5)\nexit 0")).returncode == 5
    site.provide("kimi-launch", f"{RECORD}; exit 3")
    assert site.run(site.script("demo", setup="export GREETING='hi there'  # why")).returncode == 3
    assert site.calls("kimi-launch")[0][1:3] == ["hi there", "serve"]


@pytest.mark.parametrize("nodes", [1, 4])
def test_a_container_runs_on_every_node(site, nodes):
    site.provide("kimi-launch")
    site.provide("srun", f'{RECORD}; while [[ $1 == --* ]]; do shift; done; exec "$@"')
    model, run = MODELS["mini-k3"], site.folder / "runs" / "7"
    words = ["mini", f"--model={model}", "--set=tensor_parallel_size=4", f"--set=cluster.nodes={nodes}", "--", *AWKWARD]
    container = {"image": "example.test#a/b:1", "mounts": ["/a b:/c:ro"]}
    assert site.run(site.script(*words, container=container, setup="export GREETING=inside")).returncode == 0

    serve = ["serve", str(run / "submitted.yaml"), "--run-dir", str(run)]
    expected = [["join", str(run)], [*serve, "--nodes-started"]] if nodes > 1 else [serve]
    expected[-1] += ["--", *AWKWARD]
    assert sorted(call[1:] for call in site.calls("kimi-launch")) == [["inside", *call] for call in expected]
    places = {"join": {"--nodes=3", "--ntasks=3", "--exclude=n1"}, "serve": {"--nodes=1", "--nodelist=n1"}}
    pyxis = {
        "--container-image=example.test#a/b:1",
        f"--container-mounts={model}:{model}:ro,{site.folder}:{site.folder},/var/tmp:/var/tmp,/a b:/c:ro,{run}:{run}",
        f"--container-workdir={site.folder}",
    }
    for call in site.calls("srun"):
        assert pyxis | places["join" if "join" in call else "serve"] <= set(call)


def test_a_container_is_not_held_to_the_jobs_count_of_cpus(site, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "40")
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "cpu=40")
    site.provide("srun", 'echo "[$SLURM_CPUS_PER_TASK$SLURM_TRES_PER_TASK]"')
    assert site.run(site.script("demo", container={"image": "a"})).stdout == "[]\n"


def test_a_container_reaches_the_files_that_a_snapshot_links_to(site):
    repository, shared = site.root / "hub" / "models--a--b", site.root / "hub" / "blobs"
    snapshot = repository / "snapshots" / "c"
    snapshot.mkdir(parents=True)
    shutil.copytree(MODELS["mini-k3"], shared)
    for blob in shared.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    script = site.script("mini", f"--model={snapshot}", container={"image": "a"})
    assert f"--container-mounts={repository}:{repository}:ro,{shared}:{shared}:ro," in script


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("account", name) for name in ["a\n#SBATCH --qos=b", "a\n", "a\r", "a --qos=b", "a#b", "a'", "a\\", ""]),
        *(("directives", [text]) for text in ["--comment='a\nb'", "--a=1 --b=2", "--a='b", "--a\\", "hetjob", "--"]),
        ("partition", "a\u2028b"),
        ("qos", "a\0"),
        ("time", "an hour"),
        ("setup", "a\0"),
        ("container", {"image": "a\nb"}),
        ("container", {"mounts": ["/a"]}),
        ("container", {"image": "a", "mounts": ["/a:/a,/b:/b"]}),
    ],
)
def test_what_could_end_or_extend_a_directive_is_refused(site, key, value):
    status, script, message = site.sbatch("demo", **{key: value})
    assert (status, script, message.count("\n")) == (2, "", 1)
    assert f"slurm.{key}" in message


def test_a_refusal_submits_nothing(site):
    site.provide("sbatch")
    (site.folder / "file").touch()
    for words, reason in [
        (["tep8_b300", "--gpu=h100"], "refused:"),
        (["demo", "--run-dir=file/run"], "cannot write the run folder"),
        (["demo", "--run-dir=a,b", "--set=slurm.container.image=a"], "cannot mount"),
    ]:
        status, output, message = site.sbatch(*words, "--submit")
        assert (status, output, site.calls("sbatch")) == (1, "", [])
        assert reason in message


@pytest.mark.parametrize("container", [None, {"image": "a"}])
@pytest.mark.parametrize(
    ("server", "status", "requeued"),
    [
        ("serve; receive USR1", 0, True),
        ("receive USR1", 0, False),  # its time ran out while it loaded
        ("serve; kill -KILL $$", 137, False),
        ("exit 1", 1, False),
    ],
)
def test_a_job_requeues_itself_only_if_it_was_serving_when_its_time_ran_out(site, container, server, status, requeued):
    endpoint = site.folder / "runs" / "7" / "endpoint.json"
    endpoint.parent.mkdir(parents=True)
    endpoint.touch()  # as a run that was killed leaves it
    site.provide("scontrol")
    site.provide("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    site.provide("kimi-launch", f"{SERVER}\n{server}")
    script = site.script("demo", requeue=True, setup=":", container=container)
    assert {"#SBATCH --requeue", "#SBATCH --signal=B:USR1@110", "#SBATCH --open-mode=append"} <= {*script.split("\n")}
    assert site.run(script).returncode == status
    assert (["requeue", "Incomplete", "7"] in [call[2:] for call in site.calls("scontrol")]) == requeued
    assert not endpoint.exists()


@pytest.mark.parametrize(("keys", "name"), [({"requeue": True}, "TERM"), ({"container": {"image": "a"}}, "USR1")])
def test_the_script_passes_on_a_signal_that_only_it_gets(site, keys, name):
    site.provide("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    site.provide("kimi-launch", f"{SERVER}\nserve; receive {name}")
    done = site.run(site.script("demo", setup=":", **keys))
    assert (done.returncode, done.stdout) == (0, "drained\n")


@pytest.mark.parametrize(
    ("words", "directives", "reason"),
    [
        (["--", "true"], [], "afresh in every run"),
        ([], ["--no-requeue"], "--no-requeue"),
        ([], ["--signal=USR1@600"], "needs --signal=B:USR1@110"),
        ([], ["--signal=B:USR1@20"], "not 20 s"),
        (["--set=supervision.drain_timeout_s=70000"], [], "at most 65535 s"),
        (["--time=2:50"], [], "longer --time"),
        ([], ["--signal=B:10@3600", "--time=0-1"], "longer --time"),
    ],
)
def test_a_job_that_could_not_requeue_itself_is_refused(site, words, directives, reason):
    status, script, message = site.sbatch("demo", *words, requeue=True, directives=directives)
    assert (status, script, message.count("\n")) == (1, "", 1)
    assert reason in message


@pytest.mark.parametrize("limit", ["3", "2:51", "1:00:00", "1-0", "0-0:3", "0", "UNLIMITED"])
def test_a_time_limit_that_leaves_time_to_serve_is_taken(site, limit):
    assert site.directives("demo", f"--time={limit}", requeue=True)["signal"] == "B:USR1@110"


def test_a_signal_that_would_start_no_drain_gets_a_warning(site):
    for option, warned in [("B:USR1@600", False), ("RB:sigusr1", False), ("USR1@600", True), ("B:USR2", True)]:
        assert ("without a drain" in site.sbatch("demo", directives=[f"--signal={option}"])[2]) == warned


def test_a_drain_that_slurm_would_cut_short_gets_a_warning(site):
    def messages(drain_s):
        return site.sbatch("demo", f"--set=supervision.drain_timeout_s={drain_s}")[2]

    assert "KillWait" not in messages(29)
    assert "30 s (Slurm's usual KillWait)" in messages(120)
    site.provide("scontrol", "echo 'KillWait                = 300 sec'")
    assert "KillWait" not in messages(120)
    assert "300 s (this cluster's KillWait)" in messages(300)


@pytest.mark.parametrize(
    "setting", ["api_key_file=absent", "api_keys_file=absent", "tls={cert_file: absent, key_file: absent}"]
)
def test_a_key_file_that_is_not_there_gets_a_warning_and_is_not_submitted(site, setting):
    site.provide("sbatch")
    words = "demo", f"--set=server.{setting}"
    status, script, message = site.sbatch(*words)
    assert (status, bool(script), "would fail" in message) == (0, True, True)
    status, _, message = site.sbatch(*words, "--submit")
    assert (status, site.calls("sbatch")) == (1, [])
    assert f"{site.folder}/absent" in message


def test_a_container_mounts_the_certificate(site):
    cert, key, _ = write_certificate(site.root)
    script = site.script("demo", f"--set=server.tls={{cert_file: {cert}, key_file: {key}}}", container={"image": "a"})
    assert all(f"{path}:{path}:ro" in script for path in (cert, key))


def test_a_key_file_is_looked_for_through_the_containers_mounts(site):
    (site.root / "key").write_text("secret")

    def job(path, *mounts):
        return site.sbatch("demo", f"--set=server.api_key_file={path}", container={"image": "a", "mounts": mounts})[1:]

    script, messages = job(site.root / "key")
    assert (f"{site.root}/key:{site.root}/key:ro" in script, messages) == (True, "")
    script, messages = job("/secrets/key", f"{site.root}:/secrets:ro")
    assert ("/secrets/key:" in script, messages) == (False, "")
    assert f"{site.bin}/key" in job(site.root / "key", f"{site.bin}:{site.root}")[1]  # this mount hides it
    assert "absent, which this machine lacks" in job(site.root / "key", f"{site.root}/absent:/data")[1]


def test_named_keys_are_mounted_by_themselves_only_with_a_warning(site):
    def job(path, *mounts):
        path.write_text("- {name: a, key: b}")
        _, script, text = site.sbatch(
            "demo", f"--set=server.api_keys_file={os.path.relpath(path)}", container={"image": "a", "mounts": mounts}
        )
        return "/keys:ro" in script, "keep the old keys" in text

    assert job(site.root / "keys") == (True, True)
    assert job(site.root / "keys", str(site.root)) == job(site.folder / "keys") == (False, False)
    (site.folder / "link").mkdir()
    (site.folder / "link" / "keys").symlink_to(site.root / "keys")
    assert job(site.folder / "link" / "keys") == (True, True)


def test_a_container_without_the_hubs_cache_gets_a_warning(site, monkeypatch):
    def warned(name, *mounts):
        return "does not mount the Hugging Face" in site.sbatch(name, container={"image": "a", "mounts": mounts})[2]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(site.root / "home" / "hub"))
    assert warned("tep16_b200", "/data")
    assert not warned("tep16_b200", f"{site.root}/home:/hf")
    assert not warned("tep16_b200", "/shared/models:/root/.cache/huggingface")
    assert not warned("demo")


@pytest.mark.parametrize(
    ("sbatch", "reason"),
    [
        (None, "sbatch is not on PATH"),
        ("echo 'sbatch: error: one' >&2; echo 'sbatch: error: two' >&2; exit 1", "sbatch rejected the job: one; two"),
        ("echo hello", "gave no job id"),
    ],
)
def test_a_failed_submission_gets_one_line(site, sbatch, reason):
    if sbatch:
        site.provide("sbatch", sbatch)
    status, output, message = site.sbatch("demo", "--submit")
    assert (status, output, message.count("\n")) == (1, "", 1)
    assert reason in message


def test_a_submission_says_where_to_look(site):
    site.provide("sbatch", f"{RECORD}; cat >received; echo 'Welcome'; echo '12;east'")
    status, output, messages = site.sbatch("demo", "--submit", "--qos=q")
    assert (status, output) == (0, "Submitted batch job 12\n")
    assert f"{site.folder}/slurm-12.out" in messages
    assert f"{site.folder}/runs/12/endpoint.json" in messages
    assert site.calls("sbatch")[0][2:] == ["--parsable", "--qos=q"]
    assert (site.folder / "received").read_text() == site.script("demo", "--qos=q")


@pytest.mark.parametrize(
    ("reason", "lasting"),
    [
        ("PartitionTimeLimit", True),
        ("QOSMaxWallDurationPerJobLimit", True),
        ("AssocMaxGRESPerJob", True),
        ("QOSMaxJobsPerUserLimit", False),
        ("Resources", False),
    ],
)
def test_a_job_that_waiting_will_not_start_gets_a_warning(site, reason, lasting):
    site.provide("sbatch", "cat >received; echo 12")
    site.provide("scontrol", f"echo '   JobState=PENDING Reason={reason} Dependency=(null)'")
    status, _, messages = site.sbatch("demo", "--submit")
    assert (status, f"({reason}); run `scancel 12`" in messages) == (0, lasting)


@pytest.mark.parametrize(
    ("words", "tasks"), [([], ["gsm8k"]), (["--", "--limit", "9"], ["gsm8k"]), (["--", "--tasks", "a b"], ["a b"])]
)
def test_the_evaluation_takes_gsm8k_unless_given_a_task(site, words, tasks):
    script = (ROOT / "slurm" / "gsm8k.sbatch").read_text()
    assert "lm_eval is not on PATH" in site.run(script, "demo").stderr
    site.provide("lm_eval")
    site.provide("kimi-launch", 'until [[ $1 == -- ]]; do shift; done; shift; OPENAI_BASE_URL=URL exec "$@"')
    assert site.run(script, "demo", *words).returncode == 0
    (call,) = site.calls("lm_eval")
    assert "base_url=URL/chat/completions" in call
    assert [call[index + 1] for index, word in enumerate(call) if word == "--tasks"] == tasks
