"""Everything that a recorded release made public is still there, and the files that it wrote still open."""

import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import kimi_launch
from tests.release import offline, serving
from tests.release.facts import broken, fields

RELEASES = sorted(folder.parent for folder in Path(__file__).parent.glob("*/surface"))
SERVED_TOPICS = ("routes", "request_fields", "metrics", "run_folder", "deployment_object", "status_json")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return folder, serving.observe(folder)


def read(file):
    return json.loads(file.read_text())


def assert_kept(released, today):
    assert released
    faults = broken(released, today)
    assert not faults, "\n".join(faults)


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=offline.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def test_a_release_is_recorded():
    assert RELEASES


def test_an_addition_passes_and_a_rename_or_another_type_or_word_does_not():
    def faults(today):
        return broken(fields("x", {"a": [{"b": 1, "role": "leader"}]}, ["role"]), fields("x", today, ["role"]))

    assert faults({"a": [{"b": 2.5, "role": "leader", "new": 1}], "more": {}}) == []
    assert faults({"a": [{"c": 1, "role": "leader"}]}) == ["x.a[].b is gone"]
    assert faults({"a": [{"b": "1", "role": "leader"}]}) == ["x.a[].b was number, is string"]
    assert faults({"a": [{"b": 1, "role": "driver"}]}) == ["x.a[].role = leader is gone"]


def test_a_command_may_require_less_and_not_more():
    one, two = ({"plan": f"a command with {count} required"} for count in (1, 2))
    assert (len(broken(two, one)), len(broken(one, two))) == (0, 1)


@pytest.mark.parametrize("topic", offline.TOPICS, ids=lambda topic: topic.__name__)
def test_what_needs_no_server_is_kept(release, topic):
    assert_kept(read(release / "surface" / f"{topic.__name__}.json"), topic())


@pytest.mark.slow
def test_recipe_values_are_still_permitted(release):
    released = read(release / "surface" / "recipe_values.json")
    assert [pair for pair in released if not offline.is_read(pair)] == []
    by_value = defaultdict(list)
    for pair in (pair for pair, how in released.items() if how == "tolerated"):
        by_value[pair.partition("=")[2]].append(pair)
    assert by_value
    for pairs in by_value.values():
        assert offline.is_accepted(pairs), [pair for pair in pairs if not offline.is_accepted([pair])]


@pytest.mark.whole_ray
@pytest.mark.parametrize("topic", SERVED_TOPICS)
def test_what_a_server_shows_is_kept(release, served, topic):
    assert_kept(read(release / "surface" / f"{topic}.json"), served[1][topic])


@pytest.mark.whole_ray
def test_a_reader_of_the_bench_report_can_read_todays(release, served):
    files = (release / "bench.json", served[0] / "bench.json")
    assert_kept(*(fields("bench", read(file), ["format_version"]) for file in files))


@pytest.mark.slow
def test_a_reader_of_the_doctors_report_can_read_todays(release, tmp_path):
    """Torch's kernels leave the doctor nothing to interpret. `/status` and the benchmark pin the operators' names."""
    python("-m", "kimi_launch", "doctor", "--set", "kernels.backend=torch", "-o", tmp_path / "doctor.json")
    reports = [read(folder / "doctor.json") | {"environment": {}} for folder in (release, tmp_path)]
    assert_kept(*(fields("doctor", report, ["format_version"]) for report in reports))


def test_a_run_folders_recipe_gives_the_same_deployment(release):
    report, then = kimi_launch.check(release / "run" / "recipe.yaml"), read(release / "run" / "preflight.json")
    assert report.ok
    assert (report.model, report.layout, report.ranks) == (then["model"], then["layout"], then["ranks"])
    assert_kept(fields("preflight", then), fields("preflight", json.loads(report.to_json())))


@pytest.mark.parametrize(("name", "commands"), [("job.sbatch", ["serve"]), ("container-job.sbatch", ["join", "serve"])])
def test_a_job_scripts_recipe_and_command_lines_are_accepted(release, tmp_path, name, commands):
    script = (release / name).read_text()
    (recipe := tmp_path / "submitted.yaml").write_text(re.search(r"<<'RECIPE'\n(.*)^RECIPE$", script, re.S | re.M)[1])
    report = kimi_launch.check(recipe)
    assert report.ok
    assert f"#SBATCH --nodes={report.nodes}\n" in script

    lines = re.findall(r' (serve|join) ("\$run_folder.*?)(?: &)?$', script, re.M)
    assert [command for command, _ in lines] == commands
    for command, words in lines:
        arguments = shlex.split(words.replace("$run_folder", str(tmp_path)))
        offline.command_group().commands[command].make_context(command, arguments)  # raises on bad usage


def test_a_tuning_file_is_accepted(release):
    tuned = {entry["kernel"] for entry in read(release / "tuning.json")["configs"]}
    assert tuned == {row["kernel"] for row in read(release / "results.json")["stages"]["tune"].values()}
    assert kimi_launch.check("tep16_b200", [f"kernels.tuning={release / 'tuning.json'}"]).problems == ()


@pytest.mark.triton
@pytest.mark.slow
def test_the_gpu_benchmark_goes_on_from_its_results_and_kernels_look_up_the_same_keys(release, tmp_path):
    """A kernel that looked up another name or shape would be searched anew, and would ignore a user's tuning file."""
    results = read(release / "results.json")
    results["torch"], results["card"]["triton"] = torch.__version__, version("triton")  # it refuses other versions
    (tmp_path / "results.json").write_text(json.dumps(results))
    python("-m", "benchmarks.gpu", "tune", "--rehearse", "--deployments", "TEP16", "--out", tmp_path)
    today = read(tmp_path / "results.json")
    assert_kept(fields("results", results), fields("results", today))
    then, now = results["stages"]["tune"], today["stages"]["tune"]
    kernels = {row["kernel"] for row in then.values()}
    assert {name: row for name, row in now.items() if row["kernel"] in kernels} == then
