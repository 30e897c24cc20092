import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.workers.scheduler.suffix_automaton import SuffixAutomaton


def by_search(text, most, max_matching_ngram_size):
    for length in [max_matching_ngram_size] if max_matching_ngram_size else range(len(text) - 1, 0, -1):
        for end in range(length, len(text)):
            if text[end - length : end] == text[-length:]:
                return text[end : end + most]
    return []


def test_the_draft_is_what_followed_the_first_occurrence():
    automaton = SuffixAutomaton([1, 2, 3, 9, 1, 2, 4, 1, 2])
    assert (automaton.read(8), automaton.propose(2)) == (8, [])
    assert (automaton.read(8), automaton.propose(2)) == (1, [3, 9])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3), max_size=60), st.sampled_from([None, None, 1, 2, 5]))
def test_it_agrees_with_a_search_after_every_token(tokens, max_matching_ngram_size):
    text = []
    automaton = SuffixAutomaton(text, max_matching_ngram_size)
    for token in tokens:
        text.append(token)
        automaton.read(1)
        assert automaton.propose(4) == by_search(text, 4, max_matching_ngram_size)


@pytest.mark.parametrize("max_matching_ngram_size", [None, 3])
@pytest.mark.parametrize("token_at", [lambda at: 0, lambda at: at.bit_count() % 2, lambda at: at * at % 1009])
def test_work_and_states_are_linear(monkeypatch, token_at, max_matching_ngram_size):
    follow, calls, tokens = SuffixAutomaton._follow, [], 5000
    monkeypatch.setattr(SuffixAutomaton, "_follow", lambda *arguments: calls.append(1) or follow(*arguments))
    automaton = SuffixAutomaton([token_at(at) for at in range(tokens)], max_matching_ngram_size)
    automaton.read(tokens)
    assert len(calls) < 8 * tokens
    assert len(automaton._link) <= 2 * tokens
