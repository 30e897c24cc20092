import json
import random
import re

import pytest

from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary, read_vocabulary
from training.data.conversations import generate
from training.data.examples import BATCH_TOKENS, Encoder, render
from training.data.merges import learn_merges
from training.evaluation import held_out
from training.shape import SHIPPED


def dialogues(seed, count, **options):
    rng = random.Random(seed)
    return [generate(rng, **options) for _ in range(count)]


def test_the_seed_decides_the_dialogues():
    assert dialogues(1, 30) == dialogues(1, 30) != dialogues(2, 30)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["recall", "tool call", "tool result", "repeat"])
def test_held_out_values_are_not_in_training(task):
    trained = dialogues(0, 1000, task=task)
    assert not {dialogue.value for dialogue in held_out(task, 500)} & {dialogue.value for dialogue in trained}


def test_held_out_words_are_not_even_filler():
    text = json.dumps(
        [(dialogue.request["messages"], dialogue.answer) for dialogue in dialogues(0, 2000, task="repeat")]
    )
    words = {dialogue.value.lower() for dialogue in held_out("recall", 500) if dialogue.value.isalpha()}
    repeated = set(re.findall(r"[a-z]+", " ".join(re.findall(r'Repeat: ([^"]*)', text)).lower()))
    assert len(words) > 200
    assert len(repeated) > 1000
    assert not words & repeated


def test_only_what_the_model_generates_is_trained():
    encoder = Encoder(read_vocabulary(SHIPPED))
    for dialogue in dialogues(3, 100):
        prompt, answer = map(encoder.encode, render(dialogue))
        tokens, trained = encoder.example(dialogue)
        assert tokens == prompt + answer
        assert trained[len(prompt) - 1 :] == [False] + [True] * len(answer)
        turns = 1 + sum(message["role"] == "assistant" for message in dialogue.request["messages"])
        ends = sum(wanted for token, wanted in zip(tokens, trained, strict=True) if token == encoder.end_of_message)
        assert ends == turns - len(dialogue.scripted)


@pytest.mark.parametrize("drill_share", [0.0, 0.9])
def test_every_batch_has_the_compiled_size(drill_share):
    encoder, rng = Encoder(read_vocabulary(SHIPPED)), random.Random(0)
    assert {len(encoder.batch(rng, drill_share, 0.5).tokens) for _ in range(10)} == {BATCH_TOKENS}


def test_merges_join_the_commonest_pairs_but_no_space_to_a_capital():
    tokens = learn_merges([" Oslo"] * 3 + [" low"] * 2, 256 + 5)
    assert tokens[256:] == [b"lo", b"Os", b"Oslo", b" lo", b" low"]
    assert Tokenizer(Vocabulary(tokens)).encode("Oslo Oslo low") == [258, ord(" "), 258, 260]
