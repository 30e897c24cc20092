"""`plan` for a workload, on a miniature with small agents, and its arithmetic on K3."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import yaml

from kimi_launch import check
from kimi_launch.orchestrator.planner.candidates import candidate
from kimi_launch.orchestrator.planner.demand import demand_of, part_of_trace
from kimi_launch.orchestrator.planner.estimate import estimate
from kimi_launch.orchestrator.planner.goal import Goal, Limits
from kimi_launch.orchestrator.planner.space import Space
from kimi_launch.orchestrator.planner.trial import run_trial, workload_for
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.reading import keys_set_by
from kimi_launch.orchestrator.utils.processes import has_exited
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.trace import TraceReplay, read_trace
from tests.orchestrator.workloads.stand_in import as_text, line
from tests.release.facts import kimi_launch_command as run

MINI = ["--gpu", "cpu", "--model", "mini-k3", "--context", "1K"]
AGENTS = ["--agents", 6, "--duration", 3, "--pause", 0.2, "--answer-tokens", 8]
TWO_STAGES = ["tensor_parallel_size=8", "pipeline_parallel_size=2"]


def planned(*arguments):
    status, output = run("plan", *arguments, "--json")
    return status, json.loads(output)


def recipes(*overrides, gpus=32, agents=40):
    """Returns the candidate of every design for K3 on B200s. Nothing is simulated."""
    base = read_input(read_recipe({"cluster": {"gpu": "b200"}, "tensor_parallel_size": 1}, overrides))[0]
    goal = Goal(workload=Agents(agents), limits=Limits(5, 30), gpus=gpus)
    demand = demand_of(goal.workload, base.settings.max_seq_len)
    with ThreadPoolExecutor(1) as pool:
        space = Space(base, keys_set_by(overrides), goal, demand, pool)
    found = [candidate(base, space.kept, each, n, demand) for each in space.designs for n in space.copies(each)]
    assert found
    return [each.whole.recipe for each in found]


@pytest.mark.slow
def test_it_finds_fewer_ranks_for_looser_limits_and_simulate_agrees(tmp_path):
    _, alone = planned(*MINI, *AGENTS, "--gpus", 1)
    speed = alone["layouts"][0]["tokens_per_s_per_user_p10"]
    assert planned(*MINI, *AGENTS, "--tokens-per-s", speed / 2)[1]["gpus"] == 1

    written, least = tmp_path / "best.yaml", 1.2 * speed
    status, plan = planned(*MINI, *AGENTS, "--tokens-per-s", least, "--write", written, "--plot", tmp_path / "plan.svg")
    report = check(written)
    assert (status, report.ok, report.ranks, report.capacity.max_seq_len) == (0, True, plan["gpus"], 1024)
    assert plan["gpus"] == min(each["gpus"] for each in plan["layouts"] if each["meets_limits"]) > 1
    assert json.loads(run("simulate", written, *AGENTS, "--json")[1])["tokens_per_s_per_user"]["p10"] >= least
    assert plan["best"] in (tmp_path / "plan.svg").read_text()


@pytest.mark.slow
def test_when_nothing_meets_the_limits_it_says_what_is_nearest_and_writes_nothing(tmp_path):
    status, output = run("plan", *MINI, *AGENTS, "--gpus", 2, "--first-token", 1e-4, "--write", tmp_path / "best.yaml")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    for words in ("The nearest is", "a tenth of the first tokens take over", "Its bottleneck:", "Leave out --gpus"):
        assert words in output


@pytest.mark.slow
def test_a_trace_is_planned_with_a_lossy_key_only_if_that_is_set_and_never_with_too_short_a_context(tmp_path, capsys):
    (trace := tmp_path / "trace.jsonl").write_text(as_text([line(0, 600, 4, [0, 1]), line(100, 520, 4, [0, 2])]))
    arguments = [*MINI, "--trace", trace, "--gpus", 1]
    assert [(each["lossy"], each["in_full"]) for each in planned(*arguments)[1]["layouts"]] == [([], True)]
    assert "TEP1 (lossy)" in run("plan", *arguments, "--set", "fp8_weights=true")[1]
    assert run("plan", *arguments, "--context", 600)[0] == 1
    assert "the longest request has 604 tokens" in capsys.readouterr().err


@pytest.mark.slow
def test_where_nothing_fits_it_gives_preflights_reason_and_turns_to_nothing_lossy():
    status, plan = planned("--gpu", "h200", "--gpus", 2, "--agents", 4)
    assert (status, plan["layouts"]) == (1, [])
    assert "weights take" in plan["verdict"]


@pytest.mark.slow
def test_the_candidates_pass_check_with_the_whole_context_and_nothing_lossy():
    found = recipes(*TWO_STAGES, "speculative_config={decoding_type: DSpark, max_draft_len: 5}")
    assert {bool(each.disaggregation) for each in found} == {False, True}
    assert {each.decode_context_parallel_size for each in found} == {1, 4, 8}
    for report in map(check, found):
        assert (report.ok, report.ranks, report.lossy, report.capacity.max_seq_len) == (True, 32, (), 2**20)
    assert {each.speculative_config.max_draft_len for each in found} == {5}


@pytest.mark.slow
def test_at_a_million_tokens_only_layouts_with_dcp_are_candidates():
    found = recipes(*TWO_STAGES, "enable_attention_dp=false", "instances=2", "max_seq_len=1048576")
    assert {(each.instances, each.decode_context_parallel_size) for each in found} == {(2, 8)}
    assert {each.speculative_config is None for each in found} == {False, True}


@pytest.mark.slow
def test_keys_that_are_set_are_kept_even_as_null_or_within_a_side():
    settings = ["speculative_config=null", "max_batch_size=5", "kv_cache_config.host_cache_size=0"]
    settings += ["decode_context_parallel_size=2", "disaggregation.decode.instances=3"]
    for each in recipes(*TWO_STAGES, *settings, gpus=64):
        assert (each.speculative_config, int(each.disaggregation.decode["instances"])) == (None, 3)
        sides = yaml.safe_dump(each.disaggregation.model_dump())
        assert not any(key in sides for key in ("batch", "host_cache", "context_parallel", "speculative"))


@pytest.mark.slow
def test_a_part_of_a_deployment_must_pass_the_limits_by_a_margin():
    base = read_input(read_recipe("mini", ["max_seq_len=1024", "instances=2", "enable_attention_dp=false"]))[0]
    goal = Goal(workload=Agents(5, duration_s=2, pause_s=0.2, answer_tokens=8))
    demand = demand_of(goal.workload, 1024)
    with ThreadPoolExecutor(1) as pool:
        space = Space(base, ["tensor_parallel_size"], goal, demand, pool)
    design = space.designs[0]
    assert estimate(design, demand, 1).tokens_per_s < estimate(design, demand, 0.2).tokens_per_s
    pair, workload = candidate(base, space.kept, design, 2, demand), workload_for(goal, demand, 2, 10)
    trial = run_trial(pair, workload, goal)
    assert (workload.count, trial.gpus, trial.simulated_gpus, trial.in_full) == (3, 4, 2, False)
    for factor, meets in ((1.05, False), (1.15, True)):
        limits = Limits(tokens_per_s=trial.tokens_per_s_per_user_p10 / factor)
        assert run_trial(pair, workload, Goal(workload=goal.workload, limits=limits)).meets_limits == meets


def test_a_part_of_a_trace_has_whole_conversations_though_all_share_a_system_prompt(tmp_path):
    blocks = [[0, 1, 2], [0, 3, 4], [0, 3, 5, 6], [0, 1, 7, 8], [0, 3, 5, 9, 10]]
    (path := tmp_path / "trace.jsonl").write_text(
        as_text([line(i, 512 * len(b) - 9, 4, b) for i, b in enumerate(blocks)])
    )
    part = part_of_trace(TraceReplay(read_trace(path)), 2)
    assert [each.at_s for each in part.trace.requests] == [0.001, 0.002, 0.004]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give --gpus N, or a workload"),
        (["--agents", 2], "or a limit"),
        (["--gpus", 8, "--first-token", 5], "it needs a workload"),
        (["--agents", 2, "--tokens-per-s", "nan"], "a number above 0"),
        (["--agents", 2, "--first-token", 0], "a number above 0"),
        (["--gpus", 8, "--context", "1G"], "such as 200000, 128K or 1M"),
        (["--gpus", 12, "--set", "tensor_parallel_size=8"], "a multiple of tensor_parallel_size=8"),
        (["--agents", 2, "--gpus", 8, "--write", __file__], "File exists"),
    ],
)
def test_bad_usage_is_refused_before_any_search(arguments, words, capsys):
    assert run("plan", "--gpu", "b200", *arguments)[0] in (1, 2)
    errors = capsys.readouterr().err
    assert words in errors
    assert "checking the layouts" not in errors


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_simulation_outlives_the_command(number):
    command = [sys.executable, "-m", "kimi_launch", "plan", *MINI, "--agents", "8", "--gpus", "1", "--duration", "9000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(text.startswith("simulating") for text in process.stderr)
        workers = psutil.Process(process.pid).children()
        process.send_signal(number)
    assert workers
    deadline = time.monotonic() + 20
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while not has_exited(worker):
                assert time.monotonic() < deadline
                time.sleep(0.05)


@pytest.mark.slow
def test_a_crowd_that_swamps_the_gpus_is_not_simulated_even_without_limits():
    status, plan = planned(*MINI, "--agents", 4096, "--gpus", 1)
    assert (status, plan["layouts"]) == (1, [])
    assert "far overloaded" in plan["verdict"]


@pytest.mark.slow
def test_gpus_that_no_design_fills_go_to_the_fastest_and_not_the_smallest():
    arguments = [*MINI, *AGENTS, "--set", "pipeline_parallel_size=2", "--set", "enable_attention_dp=false"]
    _, plan = planned(*arguments, "--gpus", 7)
    assert {each["gpus"] for each in plan["layouts"]} == {4, 6}
    assert (plan["best"], plan["gpus"]) == ("3 x PP2", 6)
    assert "leaves 1 of the 7 unused" in plan["verdict"]


@pytest.mark.slow
def test_idle_copies_add_no_throughput_and_the_workloads_notes_are_shown():
    arguments = [*MINI, "--agents", 1, *AGENTS[2:], "--set", "tensor_parallel_size=1"]
    one, four = (planned(*arguments, "--gpus", n)[1]["layouts"][0]["output_tokens_per_s_per_gpu"] for n in (1, 4))
    assert 4 * four == pytest.approx(one, rel=0.25)
    assert "the agents shrank" in run("plan", *arguments, "--gpus", 1)[1]


@pytest.mark.slow
def test_a_partition_gives_the_number_of_stages():
    _, plan = planned(*MINI, *AGENTS, "--gpus", 2, "--set", "pp_partition=[5,4]")
    assert plan["best"] == "PP2"
