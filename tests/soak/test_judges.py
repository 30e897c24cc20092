"""Each of the soak's judges passes what is right, and can fail."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.soak.answers import read_answer
from tests.soak.catalogue import COMPLETION, Turn
from tests.soak.client import Client, Manner, Reply
from tests.soak.footprints import Footprint, growths, trend_of
from tests.soak.judge import Fault, Outage, judge, judge_ill_health, judge_refusal, judge_request_log, judge_restart
from tests.soak.killer import HOLDER, RANK, ROLLING, schedule
from tests.soak.ledger import Ledger
from tests.soak.subscriber import ANNOUNCED_AGAIN, Subscriber

USAGE = {"prompt_tokens": 5, "completion_tokens": 3}
DIED = {"error": {"message": "rank 1 (pid 77 on 127.0.0.1) died", "code": "unavailable"}}


def document(token_ids=(1, 2, 3), text="abc", score=-0.5, finish_reason="length", usage=USAGE):
    logprobs = {"token_logprobs": [score] * len(token_ids), "top_logprobs": [{"a": -0.1}] * len(token_ids)}
    choice = {"index": 0, "token_ids": token_ids, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": usage}


def whole(content, status=200, began=10, ended=11):
    return Reply(began, ended, status=status, body=json.dumps(content).encode())


def stream(*documents, end="data: [DONE]\n\n", left=False):
    events = "".join(f"data: {json.dumps(each)}\n\n" for each in documents)
    return Reply(10, 11, status=200, body=(events + end).encode(), left=left)


TURN = Turn("a turn", "text completion", COMPLETION, {"prompt": "x"}, read_answer(whole(document())))
OPENING = document([1], "a", finish_reason=None)


@pytest.mark.parametrize(
    "reply",
    [
        whole(document(score=-0.5005)),
        stream(OPENING, document([2, 3], "bc")),
        stream(OPENING, end='data: {"cho', left=True),
    ],
)
def test_right_answers_pass(reply):
    assert judge(TURN, reply)[1] == []


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (whole(document(text="abd")), "text"),
        (whole(document([1, 2])), "number of scores"),
        (whole(document(score=-0.502)), "log-probabilities"),
        (whole(document(score=float("nan"))), "log-probabilities"),
        (whole(document(finish_reason="stop")), "finish_reason"),
        (whole(document(usage=USAGE | {"prompt_tokens": 4})), "prompt_tokens"),
        (whole({"choices": [], "usage": USAGE}), "other choices"),
        (stream(document(), end=""), "without"),
        (stream(document([1], score=-2), end="", left=True), "log-probabilities"),
        (stream(OPENING, DIED), "it failed"),
        (whole(DIED, 503), "it failed"),
        (whole(document(), 500), "status 500"),
    ],
)
def test_each_kind_of_wrong_reply_is_a_fault(reply, fault):
    with pytest.raises(Fault, match=fault):
        judge(TURN, reply)


@pytest.mark.parametrize(("margin", "tie"), [(0.0009, True), (0.0011, False)])
def test_another_token_passes_only_within_the_plain_runs_margin(margin, tie):
    def ask_plain(_, body):
        bias = body["logit_bias"]
        return read_answer(whole(document([1, 9 if bias[9] - bias[2] > margin else 2, 3])))

    _, (divergence,) = judge(TURN, whole(document([1, 9, 4], "axy")))
    assert (divergence.token_ids, divergence.is_a_tie(ask_plain)) == ((1, 9), tie)


@pytest.mark.parametrize("outage", [Outage(77, 1, 9), Outage(77, 12), Outage(78, 10), Outage(77, 10, whole=False)])
def test_health_may_fail_only_while_a_kill_has_left_no_instance(outage):
    judge_ill_health(whole(DIED, 503), [Outage(77, 10.5)])
    with pytest.raises(Fault):
        judge_ill_health(whole(DIED, 503), [outage])


def test_a_restart_replaces_only_its_own_ranks_and_they_map_what_their_holders_kept():
    def status(*ranks):
        names = "instance", "pid", "holder_pid", "mapped_weights"
        return {"ranks": [dict(zip(names, rank, strict=True), rank=index) for index, rank in enumerate(ranks)]}

    before = status((0, 10, 20, False), (1, 11, 21, False), (1, 12, 22, False))
    right = [(0, 10, 20, False), (1, 31, 21, True), (1, 32, 42, False)]
    assert judge_restart(before, status(*right), [1], killed_holder=22) == 1
    for index, wrong in [(0, (0, 30, 20, True)), (1, (1, 31, 21, False)), (1, (1, 31, 41, True))]:
        with pytest.raises(Fault, match=f"rank {index}"):
            judge_restart(before, status(*right[:index], wrong, *right[index + 1 :]), [1], killed_holder=22)


def test_a_bad_request_must_get_its_own_status():
    judge_refusal(whole(DIED, 400), 400)
    with pytest.raises(Fault, match="500, not 400"):
        judge_refusal(whole(DIED, 500), 400)


@contextmanager
def endless_server(greeting, filler):
    """Its one reply never ends."""
    stop = threading.Event()

    def serve():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(greeting)
            while not stop.wait(0.01):
                connection.sendall(filler)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            stop.set()
            thread.join()


@pytest.mark.parametrize("sent", [(b"", b""), (b"HTTP/1.1 200 OK\r\n\r\n", b" ")], ids=["silent", "trickling"])
@pytest.mark.parametrize("manner", [Manner(), Manner(pause_s=0.001)], ids=["prompt", "slow"])
def test_a_request_that_hangs_is_a_fault(sent, manner):
    with endless_server(*sent) as url:
        reply = Client(url, deadline_s=0.1).ask(COMPLETION, {}, manner)
    with pytest.raises(Fault, match="it hung"):
        judge(TURN, reply)


@pytest.mark.parametrize(
    ("footprint_at", "grown"),
    [
        (lambda minute: (min(100 + 20 * minute, 280), 40, 30), []),
        (lambda minute: (100 + 90 * (minute > 29), 40 + minute % 5, 30), []),
        (lambda minute: (100 + minute / 2, 40, 30), ["memory_mib"]),
        (lambda minute: (100, 40 + minute, 30 + minute), ["descriptors", "threads"]),
    ],
    ids=["warm-up", "a spike", "a leak", "other leaks"],
)
def test_growth_after_warm_up_is_a_fault(footprint_at, grown):
    samples = [(second, Footprint(*footprint_at(second / 60))) for second in range(0, 1800, 3)]
    assert [text.split()[4] for text in growths(trend_of("controller", samples))] == grown


def test_the_ranks_last_life_is_long_enough_to_judge():
    assert schedule(1800, fleet=False) == [(time_s, RANK) for time_s in (180, 360, 540, 720, 900, 1080)]
    assert schedule(1800, fleet=True)[-1][0] == 1080


@pytest.mark.parametrize("minutes", [1, 8, 10, 12, 15, 30])
def test_a_fleet_meets_every_fault_however_short_the_run(minutes):
    assert {fault for _, fault in schedule(60 * minutes, fleet=True)} == {RANK, HOLDER, ROLLING}


def test_events_must_be_consecutive_and_consistent():
    stored, removed = (
        {"type": kind, "group_idx": 0, "medium": "GPU", "block_hashes": [1]} for kind in ("BlockStored", "BlockRemoved")
    )
    subscriber = Subscriber(Ledger())
    subscriber.apply(0, [stored, removed, stored, {"type": "AllBlocksCleared"}], 0)
    for number, events in [(1, [removed]), (2, [stored, stored]), (4, [])]:
        with pytest.raises(Fault):
            subscriber.apply(number, events, 0)


def test_a_host_block_that_is_computed_anew_does_not_count_as_having_survived():
    def stored(medium, block):
        return {"type": "BlockStored", "group_idx": 0, "medium": medium, "block_hashes": [block]}

    subscriber = Subscriber(ledger := Ledger())
    subscriber.apply(0, [stored("CPU", 1), stored("CPU", 2), {"type": "AllBlocksCleared"}], 1)
    subscriber.apply(1, [stored("CPU", 1), stored("GPU", 2), stored("CPU", 2)], 1)
    assert (ledger.counts[ANNOUNCED_AGAIN], subscriber.times_cleared) == (1, {1: 1})


@pytest.mark.parametrize("wrong", [[], [("a", 500)], [("a", 200), ("a", 200)], [("a", 200), ("poll", 200)]])
def test_a_line_that_is_missing_wrong_doubled_or_of_a_poll_is_a_fault(tmp_path, wrong):
    def judge_lines(lines):
        text = "".join(json.dumps({"request_id": name, "status": status}) + "\n" for name, status in lines)
        (tmp_path / "requests.jsonl").write_text(text)
        return judge_request_log(tmp_path, [("/v1/completions", "a", 200), ("/health", "poll", 200)])

    assert judge_lines([("a", 200), ("of a client that left", 499)]) == 2
    with pytest.raises(Fault):
        judge_lines(wrong)
