import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.workers.messages import Constraint
from tests.support.grammars import MERGED, MINI, Model, conversation, json_schema, members, partial, tool

MODEL = Model(MERGED)
SCHEMA = members(a={"type": "string"}, b={"type": "array"})
CALL = conversation(tools=[tool("f", SCHEMA)], tool_choice="required")
CONTINUED = conversation(response_format=json_schema(SCHEMA), messages=partial(content='{"a'))


@pytest.mark.parametrize("asked", [CALL, CONTINUED])
def test_taking_back_restores_every_mask(asked):
    constraint = k3_constraint(asked, MODEL.grammars)
    tokens = MODEL.walk(constraint, 1) + sorted(MODEL.end_ids) * 2
    matcher, masks = MODEL.grammars.matcher(constraint), []
    for token in tokens:
        masks.append(matcher.allowed())
        assert matcher.accept(token)
    at, generator = len(tokens), random.Random(0)
    for target in [*range(at - 1, at - 8, -1), *generator.choices(range(at), k=60), at - 1, 0]:
        assert all(map(matcher.accept, tokens[at:target]))
        matcher.take_back(max(0, at - target))
        at = target
        assert not matcher.accept(MERGED.special_ids["[PAD]"])
        assert matcher.allowed() == masks[at]


@pytest.mark.parametrize("vocab_size", [262, 509, 1000])
def test_the_model_may_have_more_or_fewer_ids_than_the_tokenizer(vocab_size):
    model = Model(MINI, vocab_size)
    constraint = k3_constraint(CALL, model.grammars)
    tokens, matcher = model.walk(constraint, 0), model.grammars.matcher(constraint)
    for token in tokens:
        assert max(model.allowed(matcher)) <= MINI.special_ids["<|sep|>"]
        assert not matcher.accept(vocab_size)
        assert matcher.accept(token)
    assert set(model.allowed(matcher)) == model.end_ids


def test_a_model_without_the_control_ids_is_refused():
    with pytest.raises(InvalidRequest, match="no token"):
        k3_constraint(CALL, Model(MINI, 259).grammars)


def test_a_failed_matcher_offers_a_token_and_accepts_none():
    matcher = MODEL.grammars.matcher(Constraint(k3_constraint(CONTINUED, MODEL.grammars).grammar, MODEL.encode(["]"])))
    assert not any(map(matcher.accept, [*MODEL.allowed(matcher), *range(256)]))
    assert MODEL.allowed(matcher)
    assert "cannot be held" in matcher.failure()


def test_threads_share_grammars():
    def walk(seed):
        return MODEL.walk(k3_constraint(CALL, MODEL.grammars), seed)

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(walk, range(12))) == list(map(walk, range(12)))
