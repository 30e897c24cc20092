import random
from dataclasses import replace

import pytest

from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.orchestrator.chat.k3.parser import K3Parser
from kimi_launch.orchestrator.chat.kimi_linear.grammar import kimi_linear_constraint
from kimi_launch.orchestrator.chat.markup import Control, close_tag, open_tag
from tests.support.grammars import MERGED, Model, conversation, json_schema, members, partial, tool

MODEL = Model(MERGED)
ENDING = MODEL.encode([*close_tag("think"), *open_tag("response")])
SCHEMA = members(a={"type": "boolean"}) | {"additionalProperties": False}
REQUESTS = {
    "free": {"tools": [tool("f", SCHEMA)]},
    "json": {"response_format": json_schema(SCHEMA)},
    "call": {"tools": [tool("f", SCHEMA)], "tool_choice": tool("f")},
}
# The messages, and what the model writes before its reasoning.
STARTS = {
    "new": ({}, []),
    "continued": ({"messages": partial(reasoning_content="So")}, []),
    "empty": ({"messages": partial(content="")}, MODEL.encode(open_tag("think"))),
}


def constrain(budget, **request):
    return k3_constraint(replace(conversation(**request), thinking_budget=budget), MODEL.grammars)


def masks(constraint, tokens):
    if constraint is None:
        return [list(range(MODEL.vocab_size))] * len(tokens)
    matcher, seen = MODEL.grammars.matcher(constraint), []
    for token in tokens:
        seen.append(MODEL.allowed(matcher))
        assert matcher.accept(token)
    return seen


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("budget", [0, 1, 5, 6])
def test_only_the_ending_is_forced_and_only_once_the_budget_is_spent(budget, kind, start):
    messages, lead = STARTS[start]
    request = REQUESTS[kind] | messages
    answer = MODEL.walk(constrain(None, **REQUESTS["call" if kind == "free" else kind], reasoning_effort="none"), 0)
    reasoning = lead + [ord("x")] * min(budget, 5)
    tokens = reasoning + ENDING + answer
    expected = masks(constrain(None, **request), tokens)
    if budget <= 5:
        expected[len(reasoning) : -len(answer)] = [[token] for token in ENDING]
    assert masks(constrain(budget, **request), tokens) == expected


@pytest.mark.parametrize("kind", REQUESTS)
def test_taking_back_restores_every_mask(kind):
    constraint = constrain(3, **REQUESTS[kind])
    tokens = [ord("x")] * 3 + ENDING + MODEL.encode(close_tag("response") if kind == "call" else ['{"a'])
    expected, matcher = masks(constraint, tokens), MODEL.grammars.matcher(constraint)
    for target in range(len(tokens)):
        assert all(map(matcher.accept, tokens))
        matcher.take_back(len(tokens) - target)
        assert target not in range(3, 3 + len(ENDING)) or not matcher.accept(ord("x"))
        matcher.take_back(0)
        assert MODEL.allowed(matcher) == expected[target]
        matcher.take_back(target)


def random_output(seed):
    names = ["think", "think", "response", "tools", "call", "message", "thinking", " think"]
    parts = [[opener, name, Control.SEP] for opener in (Control.OPEN, Control.CLOSE) for name in names]
    parts += [["x"], [" "], [Control.SEP]] * 5 + [[Control.CLOSE]]
    return MODEL.encode([piece for part in random.Random(seed).choices(parts, k=20) for piece in part])


@pytest.mark.parametrize("start", ["new", "empty"])
def test_it_counts_as_the_parser_does_whatever_tags_a_free_model_writes(start):
    constraint, forced = constrain(3, **STARTS[start][0]), 0
    for seed in range(300):
        matcher, parser = MODEL.grammars.matcher(constraint), K3Parser(MERGED, "think" if start == "new" else None)
        for token in random_output(seed):
            while len(allowed := MODEL.allowed(matcher)) == 1:
                assert parser.reasoning_tokens == 3
                assert matcher.accept(allowed[0])
                parser.add(allowed[0])
                forced += 1
            assert matcher.accept(token)
            parser.add(token)
            assert parser.reasoning_tokens <= 3
    assert forced > 10 * len(ENDING)


@pytest.mark.parametrize("start", ["new", "empty"])
@pytest.mark.parametrize("budget", [0, 3])
def test_no_token_that_was_promised_to_be_free_is_forced(budget, start):
    constraint, forced = constrain(budget, **STARTS[start][0]), 0
    for seed in range(200):
        matcher, promised = MODEL.grammars.matcher(constraint), 0
        for token in random_output(seed):
            promised = max(promised - 1, matcher.free_tokens())
            if len(allowed := MODEL.allowed(matcher)) == 1:
                assert promised == 0
                token, forced = allowed[0], forced + 1
            assert matcher.accept(token)
    assert forced > 10 * len(ENDING)


@pytest.mark.parametrize("budget", [5, 32_000])
def test_only_a_forced_ending_needs_masks(budget):
    answer = MODEL.walk(constrain(None, **REQUESTS["call"], reasoning_effort="none"), 0)
    matcher, free = MODEL.grammars.matcher(constrain(budget, **REQUESTS["free"])), []
    for token in [ord("x")] * 5 + ENDING + answer:
        free.append(matcher.free_tokens())
        assert matcher.accept(token)
    assert free[:5] == [budget - spent for spent in range(5)]
    assert free.count(0) == (len(ENDING) if budget == 5 else 0)
    assert min(free[-len(answer) :]) >= 2
    assert MODEL.grammars.matcher(constrain(budget, **REQUESTS["json"])).free_tokens() == 0


def test_a_grammar_that_opened_the_reasoning_finishes_its_character():
    messages, lead = STARTS["empty"]
    seen = masks(constrain(1, **messages, **REQUESTS["json"]), [*lead, *"ü".encode(), *ENDING])
    assert seen[-len(ENDING) :] == [[token] for token in ENDING]


def test_it_does_nothing_where_there_is_no_reasoning():
    assert constrain(0, reasoning_effort="none") is None
    assert constrain(0, messages=partial(content="So")) is None
    assert kimi_linear_constraint(replace(conversation(), thinking_budget=0), MODEL.grammars) is None


def test_tools_that_are_only_declared_are_not_compiled():
    assert constrain(9, tools=[tool(f"t{number}", SCHEMA) for number in range(600)]) == constrain(9)
