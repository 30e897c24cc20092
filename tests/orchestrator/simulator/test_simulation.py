import asyncio
import json
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.common.simulated import inputs_of, on
from kimi_launch.orchestrator.simulator import findings
from kimi_launch.orchestrator.simulator.clock import Process, run_simulated
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.trace import TraceReplay, read_trace
from tests.orchestrator.workloads.stand_in import line

SMALL_AGENTS = {"system_tokens": 600, "own_tokens": 300, "tool_tokens": 100, "answer_tokens": 20, "sigma": 0.3}
BRIEFLY = SMALL_AGENTS | {"context_tokens": 4096, "pause_s": 0.5, "duration_s": 4.0}


def trace_of(tmp_path, *lines):
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    return TraceReplay(read_trace(tmp_path / "trace.jsonl"))


def test_the_clock_jumps_and_blocking_code_takes_turns_with_the_loop():
    async def main():
        loop, times = asyncio.get_running_loop(), []

        def tick():
            for when_s in (1e5, 3e5):
                process.sleep_until(when_s)
                times.append(("process", round(loop.time())))

        process = Process(tick)
        for _ in range(2):
            await asyncio.sleep(2e5)
            times.append(("task", round(loop.time())))
        return times

    assert run_simulated(main()) == [("process", 1e5), ("task", 2e5), ("process", 3e5), ("task", 4e5)]


def test_a_fault_in_a_process_or_a_deadlock_ends_the_run():
    async def main(work):
        Process(work)
        await asyncio.Event().wait()

    with pytest.raises(ZeroDivisionError):
        run_simulated(main(lambda: 1 / 0))
    with pytest.raises(RuntimeError, match="stuck"):
        run_simulated(main(lambda: None))


@pytest.mark.parametrize("recipe", ["tep16_b200", "dep16_gb300"])
def test_a_later_line_hits_what_an_earlier_one_left_and_a_long_one_is_refused(tmp_path, recipe):
    lines = line(0, 1030, 5, [0, 1, 2]), line(9000, 1600, 3, [0, 1, 3, 4]), line(9001, 4000, 200, list(range(5, 13)))
    figures = simulate(inputs_of([recipe, "max_seq_len=4096"]), trace_of(tmp_path, *lines)).figures
    assert [(each.cached_tokens, each.output_tokens, each.outcome) for each in figures.requests] == [
        (0, 5, "answered"),
        (1024, 3, "answered"),
        (0, 0, "refused"),
    ]


def test_a_full_queue_refuses_as_the_servers_does(tmp_path):
    inputs = inputs_of(["tep16_b200", "max_batch_size=2", "server.max_queued_requests=1"])
    figures = simulate(inputs, trace_of(tmp_path, *(line(0, 100, 2, [each]) for each in range(5)))).figures
    assert (figures.answered, figures.refused) == (3, 2)


def test_a_prefix_comes_back_from_the_host_tier(tmp_path):
    small = ["tep16_b200", "max_seq_len=4096", "kv_cache_config.max_tokens=4096"]
    first, other = list(range(7)), list(range(7, 14))
    replay = trace_of(tmp_path, line(0, 3100, 1, first), line(9000, 3500, 1, other), line(18000, 3200, 1, first))
    with_host, without = (
        simulate(inputs_of([*small, f"kv_cache_config.host_cache_size={size}"]), replay).figures for size in ("1GiB", 0)
    )
    assert (with_host.requests[2].cached_tokens, without.requests[2].cached_tokens < 1024) == (3072, True)
    assert with_host.hit_rate_by_tier == {"device": 0, "host": with_host.hit_rate}


def test_a_run_follows_from_its_seed():
    inputs = inputs_of(["tep16_dcp16_dspark_b200"])
    first, again, other = (simulate(inputs, Agents(4, seed=0, **BRIEFLY), seed=seed).to_json() for seed in (0, 0, 1))
    assert first == again != other
    assert sum(json.loads(first)["step_time"].values()) == pytest.approx(1)


@pytest.mark.parametrize("recipe", ["tep16_dcp16_dspark_b200", "dep16_sa_gb300"])
def test_drafts_are_accepted_as_stated_and_the_real_back_off_gives_up_on_bad_ones(recipe):
    async def scenario(client):
        await client.ask(100, 600)
        return await client.deployment.counters()

    def counters(acceptance, backoff):
        changes = ["speculative_config.max_draft_len=2", f"speculative_config.backoff={backoff}"]
        return on([recipe, *changes], scenario, acceptance)

    always = counters(0.6, backoff=False)
    assert always["accepted_tokens"] / always["verifications"] == pytest.approx(0.6 + 0.6**2, abs=0.15)
    assert counters(0.0, backoff=True)["verifications"] < 60


def test_overlap_hides_the_hosts_time():
    async def gap_s(client):
        answer = await client.ask(100, 50)
        return (answer.last_s - answer.first_s) / 49

    overlapped = on(["tep16_b200"], gap_s)
    serial = on(["tep16_b200", "disable_overlap_scheduler=true"], gap_s)
    assert overlapped < serial < overlapped + 0.002


def totals(**changes):
    usual = {"elapsed_s": 100, "steps": 9, "running_s": 1000, "part: MLA": 70, "part: KDA": 20}
    return Counter(usual | changes)


@pytest.mark.parametrize(
    ("changes", "recomputed", "words"),
    [
        ({"idle_s": 60}, 1, "sleep 60% of the time"),
        ({"idle_s": 60, "prefill_s": 40, "waiting_for_tokens_s": 80}, 1, "60% of the time, but in bursts, prefill: "),
        ({"prefill_s": 60}, 9, "cache misses"),
        ({"prefill_s": 60, "prefill_step_tokens": 1, "prefill_step_most_tokens": 16}, 1, "6% busy"),
        ({"prefill_s": 90, "waiting_for_slots_s": 500}, 1, "prefill: "),
        ({"waiting_for_slots_s": 500}, 1, "5.0 requests wait on average; raise max_batch_size"),
        ({"waiting_for_pages_s": 500}, 1, "raise decode_context_parallel_size"),
        ({}, 1, "decoding, with 10.0 requests running on average; a step's largest part is MLA (70%)"),
        ({"steps": 0}, None, "no request was served"),
    ],
)
def test_the_bottleneck_is_named(changes, recomputed, words):
    figures = type("Figures", (), {"prefilled_over_new_tokens": recomputed})
    assert words in findings.bottleneck(totals(**changes), figures, inputs_of(["tep16_b200"]).settings)


@pytest.mark.parametrize(
    ("changes", "shared_blocks", "words"),
    [
        ([], 0, "prefill: "),
        ([], 15, "prefill: "),
        (["max_seq_len=9000", "kv_cache_config.max_tokens=9000"], 0, "the KV cache is full"),
    ],
)
def test_a_queue_is_blamed_on_the_cache_only_if_that_is_full(tmp_path, changes, shared_blocks, words):
    streams = [line(0, 100, 150, [each]) for each in range(2)]
    blocks = [[*range(10, 10 + shared_blocks), *range(100 * n + shared_blocks, 100 * n + 16)] for n in range(1, 5)]
    replay = trace_of(tmp_path, *streams, *(line(500, 8192, 1, each) for each in blocks))
    assert simulate(inputs_of(["tep16_b200", *changes]), replay).bottleneck.startswith(words)


def test_dep_with_fewer_requests_than_replicas_is_told_to_try_tep():
    figures = type("Figures", (), {"prefilled_over_new_tokens": 1})
    settings = inputs_of(["dep16_gb300"]).settings
    few, many = (findings.bottleneck(totals(running_s=seconds), figures, settings) for seconds in (300, 3000))
    assert ("enable_attention_dp=false" in few, "enable_attention_dp" in many) == (True, False)


def test_the_longest_trace_ends_at_the_slowest_pace(tmp_path):
    replay = trace_of(tmp_path, line(0, 9, 3, [0]), line(31 * 86_400_000, 9, 3, [1]))
    first, last = simulate(inputs_of(["demo"]), TraceReplay(replay.trace, pace=0.001)).figures.requests
    assert last.first_token_s == pytest.approx(first.first_token_s, rel=0.01)


def test_a_signal_gives_a_report_of_what_there_is():
    def progress(done):
        if done > 0.5:
            os.kill(os.getpid(), signal.SIGUSR1)

    workload = Agents(2, **BRIEFLY | {"duration_s": 60.0})
    report = simulate(inputs_of(["tep16_b200"]), workload, progress=progress, signals=[signal.SIGUSR1])
    assert (report.run.complete, report.figures.answered > 0) == (False, True)


@pytest.mark.slow
def test_the_command_needs_neither_torch_nor_ray(tmp_path):
    trace_of(tmp_path, line(0, 600, 4, [0, 1]))
    program = (
        "import sys; sys.modules.update(torch=None, ray=None); from kimi_launch.orchestrator.cli import main; main()"
    )
    arguments = ["simulate", "dep16_gb300", "--trace", tmp_path / "trace.jsonl", "--json"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True)
    report = json.loads(result.stdout)
    assert (report["format_version"], report["times"], report["requests"][0]["output_tokens"]) == (1, "simulated", 4)
