import json
import re
from collections import Counter

import pytest

from kimi_launch.orchestrator.workloads.plot import draw
from kimi_launch.orchestrator.workloads.report import Served, WorkloadReport
from kimi_launch.orchestrator.workloads.run import Run
from kimi_launch.orchestrator.workloads.service import Exchange

COUNTERS = {"output_tokens": 80, "device_hit_tokens": 300, "host_hit_tokens": 100, "preemptions": 2}
EXTRAS = {"step_time": {"attention": 0.25, "experts": 0.75}, "bottleneck": "Prefill is.", "notes": ["It is fitted."]}


def exchange(sent_s, chunks, **fields):
    made = Exchange(1000, sent_s, reusable_tokens=512, new_tokens=488, **fields)
    for at_s, tokens in chunks:
        made.add_chunk(at_s, [0] * tokens)
    return made


def exchanges():
    return [
        exchange(100, [(101, 2), (104, 3), (105, 1)], cached_tokens=500, ended_s=105),
        exchange(101, [], ended_s=101, refused=True, error="the queue is full"),
        exchange(102, [(102.1, 1)], cached_tokens=300, ended_s=103, error="rank 1 died"),
        exchange(103, [(106, 1), (107, 3)]),  # It has stalled since.
        exchange(107, []),
    ]


def report(exchanges, counters=COUNTERS, simulated=True, **extras):
    times = {"start_s": 100, "end_s": 110, "stopped_s": 112}
    run = Run(title="5 agents", settings={"agents": 5}, exchanges=exchanges, counters=Counter(counters), **times)
    return WorkloadReport(run, Served(model=r"$\k3{$", layout="TEP4", gpus=4), simulated=simulated, **extras)


def test_the_json_has_each_figure():
    saved = json.loads(report(exchanges(), **EXTRAS).to_json())
    expected = {
        "format_version": 1,
        "kind": "simulation",
        "times": "simulated",
        "hit_rate": 0.2,
        "ideal_hit_rate": 0.512,
        "hit_rate_by_tier": pytest.approx({"device": 0.15, "host": 0.05}),
        "prefilled_over_new_tokens": 2200 / (3 * 488),
        "output_tokens_per_s_per_gpu": 2,
        "first_token_s": pytest.approx({"p50": 3, "p90": 4.6, "p99": 4.96}),
        "tokens_per_s_per_user": pytest.approx({"p10": 0.55, "p50": 0.75, "p90": 0.95}),
        "preemptions": 2,
        "answered": 1,
        "unfinished": 2,
        "refused": 1,
        "failed": 1,
        "errors": {"the queue is full": 1, "rank 1 died": 1},
        "step_time": EXTRAS["step_time"],
        "bottleneck": "Prefill is.",
    }
    assert {name: saved[name] for name in expected} == expected
    names = ("prompt_tokens", "cached_tokens", "output_tokens", "first_token_s", "longest_gap_s", "outcome")
    assert [tuple(each[name] for name in names) for each in saved["requests"]] == [
        (1000, 500, 6, 1, 3, "answered"),
        (1000, 0, 0, None, None, "refused"),
        (1000, 300, 1, None, None, "failed"),
        (1000, 0, 4, 3, 5, "unfinished"),
        (1000, 0, 0, 5, None, "unfinished"),
    ]
    assert saved["notes"][0] == "It is fitted."
    assert saved["notes"][1].startswith("1 had no first token")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulated", "word", "other"), [(True, "simulated", "measured"), (False, "measured", "simul")]
)
def test_every_time_in_the_table_and_the_plot_says_where_it_is_from(simulated, word, other):
    made = report(exchanges(), simulated=simulated, **EXTRAS)
    figure = draw(made)
    figure.draw_without_rendering()  # as a formula, the name would raise
    labels = [label for axes in figure.axes for label in (axes.get_xlabel(), axes.get_ylabel())]
    timed = [text for text in (*made.table(), *labels) if re.search(r"[ /]s\b|time", text)]
    assert len(timed) == 10
    assert all(word in text for text in (*timed, figure.get_suptitle()))
    assert other not in "".join((*made.table(), *labels, made.to_json()))
    assert "1 refused, 1 failed" in figure.get_suptitle()
    waits = figure.axes[0]
    assert waits.get_legend().get_window_extent().y0 > waits.transData.transform((7, 5))[1]
    assert waits.lines[1].get_xydata().tolist() == [[3, 3], [7, 5]]


def test_the_table_gives_hits_by_tier_and_the_bottleneck():
    table = "\n".join(report(exchanges(), **EXTRAS).table())
    assert "20.0% of prompt tokens (ideal 51.2%), device 15.0%, host 5.0%" in table
    assert re.search(r"75\.0% experts\n +25\.0% attention\n(.*\n)*Bottleneck: Prefill is\.", table)


@pytest.mark.slow
def test_what_was_not_measured_is_null_and_not_zero():
    made = report([], {"output_tokens": 0}, simulated=False)
    saved = json.loads(made.to_json())
    assert saved["kind"] == "replay"
    assert {saved[name] for name in ("hit_rate", "hit_rate_by_tier", "preemptions", "step_time")} == {None}
    assert re.search(r"p50 - +p90 - +p99 -", "\n".join(made.table()))
    assert [axes.texts[0].get_text() for axes in draw(made).axes] == ["nothing to measure"] * 3
