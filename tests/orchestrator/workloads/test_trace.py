import gzip
import json
import re

import pytest

from kimi_launch.orchestrator.workloads import trace
from kimi_launch.orchestrator.workloads.figures import summarise
from kimi_launch.orchestrator.workloads.tokens import Blocks
from kimi_launch.orchestrator.workloads.trace import TraceReplay, read_trace
from kimi_launch.workers.spec.errors import LaunchError
from tests.orchestrator.workloads.stand_in import StandIn, as_text, line, run

BIG = 2**63 + 1  # as a float, it would equal its neighbours
LINES = [
    line(0, 700, 3, [7, 8]),
    line(1000, 1100, 5, [7, 8, BIG]),
    line(1500, 1536, 2, [7, 8, BIG + 1]),
    line(4000, 600, 9, [7, 8]),
]
CLEAN = as_text(LINES)


@pytest.fixture
def read(tmp_path):
    def read(content, first=None):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, first)

    return read


def changed(change):
    return as_text(each | change(each) for each in LINES)


def test_only_whole_blocks_that_an_earlier_line_had_whole_are_ideal_hits(read):
    clean = read(CLEAN)
    assert [each.reusable_tokens for each in clean.requests] == [0, 512, 1024, 512]
    assert clean.ideal_hit_rate == 2048 / 3936


SAVED = {
    "bom": "\ufeff" + CLEAN,
    "joined boms": "".join("\ufeff" + each for each in CLEAN.splitlines(keepends=True)),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \t\n"),
    "no last newline": CLEAN.rstrip(),
    "extra fields": CLEAN.replace("{", '{"note": "a\u2028b", "more": [{}], '),
    "extra fields in cp1252": CLEAN.replace("{", '{"user": "Zoë", ').encode("cp1252"),
    "quoted numbers": re.sub(r"\d+", r'"\g<0>"', CLEAN),
    "floats": changed(lambda each: {name: float(each[name]) for name in ("timestamp", "input_length")}),
    "out of order": as_text(LINES[index] for index in (2, 0, 3, 1)),
    "since 1970": changed(lambda each: {"timestamp": each["timestamp"] + 1_760_000_000_000}),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_trace_as_people_save_it_reads_as_the_clean_one(read, how):
    assert read(SAVED[how]) == read(CLEAN)


def test_the_first_lines_are_the_earliest_and_ties_keep_their_order(read):
    assert read(SAVED["out of order"], first=2).requests == read(CLEAN).requests[:2]
    tied = read(changed(lambda _: {"timestamp": 5}))
    assert [each.prompt_tokens for each in tied.requests] == [700, 1100, 1536, 600]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ('{"timestamp": 0, "input', "is not a JSON object"),
        ('{"timestamp": 0,}', "is not a JSON object (column 1"),
        ("[1, 2]", "is not a JSON object; a trace has one on each line, and `jq"),
        pytest.param("[" * 100_000, "is not a JSON object", id="deep"),
        pytest.param(" " * (1 << 20) + "{}", "1,048,576 characters", id="long"),
        ('{"timestamp": 0, "input_length": 5}', "it lacks output_length, hash_ids"),
        ({"timestamp": "noon"}, "timestamp is 'noon'"),
        ({"timestamp": float("nan")}, "timestamp is nan"),
        ({"timestamp": 10**400}, "timestamp is 1000"),
        ({"timestamp": 1_760_000_000_000}, "over 31 days after that of line 1"),
        ({"input_length": 0}, "input_length is 0; give a whole number from 1"),
        ({"input_length": 10**12}, "to 16,777,216"),
        ({"input_length": "1,100"}, "input_length is '1,100'"),
        ({"output_length": -1}, "output_length is -1"),
        ({"output_length": 2.5}, "output_length is 2.5"),
        ({"output_length": True}, "output_length is true"),
        ({"output_length": None}, "output_length is null"),
        ({"hash_ids": "7 8 9"}, "hash_ids is '7 8 9'"),
        ({"hash_ids": [7, 8, None]}, "hash_ids holds null"),
        ({"hash_ids": [7, 8]}, "hash_ids has 2 ids, and an input_length of 1,100 needs 3"),
    ],
)
def test_a_bad_line_is_named(read, bad, words):
    text = bad if isinstance(bad, str) else json.dumps(LINES[1] | bad)
    with pytest.raises(LaunchError, match=rf"trace\.jsonl, line 3: .*{re.escape(words)}") as refusal:
        read(f"{json.dumps(LINES[0])}\r\n\r\n{text}\r\n")
    assert len(str(refusal.value)) < 400


def test_a_file_that_is_missing_empty_or_too_large_is_refused(read, tmp_path):
    with pytest.raises(LaunchError, match="cannot read the trace"):
        read_trace(tmp_path / "missing")
    with pytest.raises(LaunchError, match="has no requests"):
        read("\n\n")
    with pytest.raises(LaunchError, match="is compressed"):
        read(gzip.compress(CLEAN.encode()))
    with pytest.raises(LaunchError, match="250,000 lines"):
        read("{}\n" * (trace.MAX_LINES + 1))
    with pytest.raises(LaunchError, match="64 MiB"):
        read_trace("/dev/zero")


def test_blocks_differ_from_their_first_token_while_the_ids_last_and_after_it_from_then_on():
    blocks = Blocks(300, seed=0)
    tokens = [blocks.join([number], 512) for number in range(900)]
    assert {each[0] for each in tokens[:300]} == set(range(300))
    assert len({tuple(each[:8]) for each in tokens}) == 900
    assert len({id(token) for each in tokens for token in each}) == 300
    assert Blocks(300, seed=0).join([5], 512) == tokens[5] != Blocks(300, seed=1).join([5], 512)


def test_prompts_are_equal_exactly_as_far_as_their_hash_ids(read):
    service = StandIn()
    run(TraceReplay(read(CLEAN)), service)
    first, second, third, fourth = (each.prompt for each in service.sent)
    assert [len(each.prompt) for each in service.sent] == [700, 1100, 1536, 600]
    assert (first, fourth, third[:1024]) == (second[:700], second[:600], second[:1024])
    assert second[1024] != third[1024]


def test_requests_go_at_the_traces_pace_however_slow_the_answers(read):
    service, done = StandIn(wait_s=lambda _, number: 100.0 - 10 * number), []
    result = run(TraceReplay(read(CLEAN), pace=0.5), service, done.append)
    assert [(each.at_s, each.max_tokens) for each in service.sent] == [(0, 3), (2, 5), (3, 2), (8, 9)]
    assert [each.first_token_s for each in summarise(result, 1).requests] == [100, 90, 80, 70]
    assert (result.duration_s, dict(result.counters)) == (100.25, {"output_tokens": 19, "preemptions": 0})
    assert done == [0.25, 0.5, 0.75, 1]
    assert not any(each.output_ids for each in result.exchanges)


def test_refused_requests_keep_their_place_and_stay_out_of_the_percentiles(read):
    service = StandIn(max_seq_len=1105, refuse=lambda _, number: number == 0)
    figures = summarise(run(TraceReplay(read(CLEAN)), service), 1)
    assert [len(each.prompt) for each in service.sent] == [700, 1100, 600]
    assert [(each.prompt_tokens, each.refused, each.first_token_s) for each in figures.requests] == [
        (700, True, None),
        (1100, False, 1),
        (1536, True, None),
        (600, False, 1),
    ]
    assert (figures.refused, figures.answered, figures.ideal_hit_rate) == (2, 2, 2048 / 3936)
    assert figures.first_token_s == {"p50": 1, "p90": 1, "p99": 1}


def test_an_output_length_of_zero_asks_for_one_token(read):
    service = StandIn()
    result = run(TraceReplay(read(as_text([line(0, 5, 0, [1])]))), service)
    assert service.sent[0].max_tokens == 1
    assert "output_length of 0" in result.notes[0]
    assert result.title == "1 request of trace.jsonl"


def test_an_interruption_aborts_what_is_in_flight_and_keeps_what_was_measured(read):
    service = StandIn()
    result = run(TraceReplay(read(CLEAN)), service, interrupt_s=2.3125)
    assert (result.complete, service.in_flight) == (False, 0)
    assert [(each.outcome, each.output_tokens, each.first_token_s) for each in summarise(result, 1).requests] == [
        ("answered", 3, 1),
        ("unfinished", 3, 1),
        ("unfinished", 0, 0.8125),
    ]


def test_a_fault_in_the_service_is_raised(read):
    with pytest.raises(ZeroDivisionError):
        run(TraceReplay(read(CLEAN)), StandIn(wait_s=lambda _, number: 1 / number))
