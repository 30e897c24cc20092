from collections import defaultdict
from itertools import islice, pairwise

import numpy as np
import pytest

from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.conversations import turns
from kimi_launch.orchestrator.workloads.figures import summarise
from kimi_launch.workers.spec.errors import LaunchError
from tests.orchestrator.workloads.stand_in import StandIn, run

SMALL = {"system_tokens": 600, "own_tokens": 100, "tool_tokens": 150, "answer_tokens": 8, "context_tokens": 2500}


def agents(count=4, **changes):
    return Agents(count, **SMALL | {"pause_s": 2.0, "duration_s": 60.0} | changes)


def by_session(service):
    sessions = defaultdict(list)
    for each in service.sent:
        sessions[each.session].append(each)
    return sessions


def test_the_default_agent_has_the_stated_medians_and_spread():
    shape = Agents(1).shape(1 << 20)
    drawn = list(islice(turns(shape, 0, 0), 20_000))
    added = [
        now.prompt_tokens - last.prompt_tokens - last.answer_tokens for last, now in pairwise(drawn) if not now.afresh
    ]
    for values, median in ((added, 2000), ([t.answer_tokens for t in drawn], 444), ([t.pause_s for t in drawn], 5)):
        assert (np.median(values), np.std(np.log(values))) == pytest.approx((median, 1), rel=0.03)
    assert np.median([each.prompt_tokens for each in drawn]) == pytest.approx(142_000, rel=0.03)
    assert 20_000 < min(each.prompt_tokens for each in drawn) < 21_000
    assert 259_000 < max(each.prompt_tokens + each.answer_tokens for each in drawn) <= 260_000


def test_agents_begin_spread_over_their_life():
    shape = Agents(200).shape(131_072)
    lengths = [next(turns(shape, 0, agent)).prompt_tokens for agent in range(200)]
    assert all(35 < count < 65 for count in np.histogram(lengths, 4, (20_000, 131_072))[0])


def test_a_prompt_is_the_last_one_and_its_real_answer_or_a_fresh_start():
    service = StandIn()
    run(agents(), service)
    sessions, system, fresh_starts = by_session(service), service.sent[0].prompt[:600], 0
    assert len(sessions) == len({tuple(sent[0].prompt[600:620]) for sent in sessions.values()}) == 4
    for sent in sessions.values():
        for last, now in pairwise(sent):
            grown = last.prompt + last.answer
            if now.prompt[: len(grown)] != grown:
                fresh_starts += 1
                assert now.prompt[600:620] != last.prompt[600:620]
                assert max(now.prompt) < service.id_bound
            assert now.prompt[:600] == system
            assert len(now.prompt) + now.max_tokens <= 2500
    assert 4 <= fresh_starts < len(service.sent) / 4


def test_lengths_and_pauses_follow_the_seed_and_not_the_service():
    def conversations(service, seed=0):
        run(agents(seed=seed), service)
        return {name: [(len(s.prompt), s.max_tokens) for s in sent[:6]] for name, sent in by_session(service).items()}

    quick = StandIn(wait_s=lambda *_: 0, gap_s=0)
    rough = StandIn(wait_s=lambda _, number: number % 3, refuse=lambda _, number: number % 5 == 0)
    assert conversations(quick) == conversations(rough) != conversations(StandIn(), seed=1)
    pauses = [turn.pause_s for turn in islice(turns(agents().shape(2500), 0, 2), 6)]
    assert [each.at_s for each in by_session(quick)["agent-2"][:6]] == pytest.approx(np.cumsum(pauses))


def test_the_ideal_hit_rate_is_the_one_that_the_prompts_themselves_give():
    service = StandIn()
    result = run(agents(max_warm_up_s=0), service)
    seen, reusable = set(), []
    for each in service.sent[: len(result.exchanges)]:
        prefixes = {tuple(each.prompt[:end]) for end in range(512, len(each.prompt) + 1, 512)}
        reusable.append(512 * len(prefixes & seen))
        seen |= prefixes
    assert [each.reusable_tokens for each in result.exchanges] == reusable
    assert summarise(result, 1).ideal_hit_rate == sum(reusable) / sum(each.prompt_tokens for each in result.exchanges)


def test_figures_are_taken_once_every_agent_has_been_prefilled():
    service, done = StandIn(wait_s=lambda _, number: 50.0 * (number + 1) if number < 4 else 1.0), []
    result = run(agents(), service, done.append)
    assert result.start_s == pytest.approx(service.sent[3].at_s + 200, abs=0.25)
    assert (result.duration_s, result.settings["warm"], result.notes) == (pytest.approx(60), True, [])
    in_window = [each.at_s for each in service.sent if result.start_s <= each.at_s < result.end_s]
    assert [each.sent_s for each in result.exchanges] == in_window
    figures = summarise(result, gpus=2)
    assert figures.first_token_s["p99"] == pytest.approx(1)
    tokens = sum(result.start_s <= at_s < result.end_s for at_s in service.token_times)
    assert figures.output_tokens_per_s_per_gpu == pytest.approx(tokens / 60 / 2)
    assert (done == sorted(done), done[-1], service.in_flight) == (True, 1, 0)


def test_a_slow_request_at_the_end_of_the_window_is_waited_for():
    service = StandIn(wait_s=lambda now_s, _: 55.0 if now_s > 40 else 1.0)
    figures = summarise(run(agents(), service), 1)
    assert (figures.unfinished, figures.first_token_s["p99"]) == (0, pytest.approx(55))


def test_a_long_answer_is_not_waited_for_once_its_speed_is_known():
    result = run(agents(1, answer_tokens=1000, sigma=0, duration_s=200), StandIn())
    figures = summarise(result, 1)
    assert result.stopped_s - result.end_s < 1
    assert (figures.unfinished, figures.requests[-1].tokens_per_s) == (1, pytest.approx(8, rel=0.02))


@pytest.mark.parametrize(("answered", "warm"), [(0, False), (30, True)])
def test_a_service_that_stops_answering_ends_the_run_and_shows_in_the_percentiles(answered, warm):
    service = StandIn(wait_s=lambda _, number: 1.0 if number < answered else 1e9)
    result = run(agents(max_warm_up_s=100), service)
    figures = summarise(result, 1)
    assert (result.complete, result.settings["warm"], figures.unfinished, service.in_flight) == (True, warm, 4, 0)
    assert result.stopped_s - result.start_s == pytest.approx(120)
    assert figures.first_token_s["p90"] > 60
    assert any("not warm" in note for note in result.notes) != warm


def test_agents_that_are_always_refused_do_not_spin():
    figures = summarise(run(agents(pause_s=0), StandIn(refuse=lambda *_: True)), 1)
    assert (figures.refused, figures.first_token_s["p50"]) == (pytest.approx(4 * 60, abs=4), None)


@pytest.mark.parametrize("max_seq_len", [8, 64, 2048, 32_767])
def test_the_defaults_shrink_to_a_small_context(max_seq_len):
    service = StandIn(max_seq_len, gap_s=0.001)
    result = run(Agents(2, duration_s=20), service)
    assert result.exchanges
    assert all(len(each.prompt) + each.max_tokens <= max_seq_len for each in service.sent)
    assert f"--system-tokens {15_000 * max_seq_len // 32_768} " in result.notes[0]


def test_lengths_that_were_given_are_never_shrunk():
    assert Agents(1, answer_tokens=444).shape(2048).answer_tokens == 444
    with pytest.raises(LaunchError, match=r"--system-tokens 15000.*context has 2,048"):
        run(Agents(1, system_tokens=15_000), StandIn(2048))


@pytest.mark.parametrize(("interrupt_s", "measured"), [(1, False), (40, True)])
def test_an_interruption_keeps_what_was_measured(interrupt_s, measured):
    service = StandIn()
    result = run(agents(), service, interrupt_s=interrupt_s)
    assert (result.complete, result.end_s, service.in_flight) == (False, interrupt_s, 0)
    assert bool(result.exchanges) == bool(result.counters["output_tokens"]) == measured


def test_a_fault_in_the_service_is_raised():
    with pytest.raises(ZeroDivisionError):
        run(agents(), StandIn(wait_s=lambda _, number: 1 / number))
