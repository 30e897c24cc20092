import json

import pytest

from training.data.conversations import Dialogue
from training.data.facts import FACTS, SMALL_TALK
from training.evaluation import Examiner, held_out
from training.shape import SHIPPED, nano_config


@pytest.fixture(scope="module")
def examiner():
    return Examiner(SHIPPED, "BF16, FP8 cache")


def test_it_is_small_and_has_the_scripts_shape():
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 10_000_000
    assert json.loads((SHIPPED / "config.json").read_text()) == nano_config()


@pytest.mark.parametrize("task", ["recall", "tool call", "tool result"])
@pytest.mark.slow
def test_it_answers_held_out_dialogues(examiner, task):
    assert len(examiner.mistakes(held_out(task, 30))) <= 3


def asked(fact, answer):
    reply = {"role": "assistant", "reasoning_content": f"This is about {fact.topic}.", "content": answer}
    return Dialogue("facts", {"messages": [{"role": "user", "content": fact.questions[0]}]}, reply, None, frozenset())


@pytest.mark.slow
def test_it_knows_every_fact(examiner):
    assert examiner.mistakes([asked(fact, fact.answer) for fact in SMALL_TALK + FACTS]) == []


def test_another_answer_is_a_mistake(examiner):
    assert len(examiner.mistakes([asked(FACTS[0], FACTS[1].answer)])) == 1
