import json

import pytest

from benchmarks.common.simulated import inputs_of
from benchmarks.layouts import MIN_BUSY, lone_prompt
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.agents import Agents

BRIEF = {"system_tokens": 600, "own_tokens": 300, "tool_tokens": 100, "answer_tokens": 20, "context_tokens": 4096}


@pytest.mark.parametrize("recipe", ["tep8_pp2_b200", "tep8_pp2_h200"])
def test_a_lone_long_prompt_keeps_both_stages_busy(recipe):
    report = lone_prompt(inputs_of([recipe]))
    assert [MIN_BUSY <= share < 1 for share in json.loads(report.to_json())["stages_busy"]] == [True, True]


def test_a_lone_stream_is_in_one_stage_at_a_time():
    report = simulate(inputs_of(["tep8_pp2_b200"]), Agents(1, **BRIEF, pause_s=0, duration_s=4))
    assert 0.8 < sum(report.stages_busy) < 1
    assert report.step_time["waiting for other stages"] > 0.4


def test_stages_replicas_and_drafts_together():
    layout = ["tep8_pp2_b200", "enable_attention_dp=true", "attention_dp_size=2", "decode_context_parallel_size=4"]
    drafting = "speculative_config={decoding_type: SA, max_draft_len: 3, backoff: false}"
    report = simulate(inputs_of([*layout, drafting]), Agents(12, **BRIEF, pause_s=0.5, duration_s=4))
    assert report.figures.answered > 12
    assert report.figures.hit_rate > 0.5
    assert report.run.counters["accepted_tokens"] > 0
    assert sum(report.step_time.values()) == pytest.approx(1)
