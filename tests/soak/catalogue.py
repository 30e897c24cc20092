"""Conversations of every kind, with the plain deployment's answer to each turn."""

import base64
import io
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from PIL import Image

from tests.soak.answers import Answer, read_answer
from tests.soak.deployments import MAX_SEQ_LEN
from training.data.conversations import generate
from training.data.words import Values

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"
TEXT_IDS = range(1536)
_ANSWER_TOKENS = 96
_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "maxLength": 40}, "sure": {"type": "boolean"}},
    "required": ["answer", "sure"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Turn:
    name: str
    kind: str
    path: str
    body: dict
    expected: Answer


def write_catalogue(client, size):
    """`size` conversations, each a list of turns. The same on every run."""
    with ThreadPoolExecutor(12) as pool:
        return list(pool.map(lambda number: _conversation(client, number), range(size)))


def answer_of(client, path, body):
    reply = client.ask(path, body)
    assert reply.status == 200, f"the plain deployment failed on {body}: {reply.broken or reply.body}"
    return read_answer(reply)


def _conversation(client, number):
    chance, turns = random.Random(number), []
    kind = list(KINDS)[number % len(KINDS)]
    body = {"temperature": 0, "max_tokens": _ANSWER_TOKENS, "return_token_ids": True} | KINDS[kind](chance)
    path = CHAT if "messages" in body else COMPLETION
    for turn in range(chance.randint(1, 3)):
        answer = answer_of(client, path, body)
        turns.append(Turn(f"conversation {number}, turn {turn}", kind, path, body, answer))
        room = MAX_SEQ_LEN - answer.usage["prompt_tokens"] - 2 * body["max_tokens"]
        if room < 128 or not (body := _next_turn(chance, body, answer.choices[0])):
            break
    return turns


def _next_turn(chance, body, choice):
    """None where an answer gives nothing to build on."""
    if "prompt" in body:
        ids = isinstance(body["prompt"][0], int)
        return body | {"prompt": body["prompt"] + choice.token_ids + chance.choices(TEXT_IDS, k=3)} if ids else None
    if choice.finish_reason == "length":
        return None
    said = {"role": "assistant", "content": choice.text, "reasoning_content": choice.reasoning}
    replies = [{"role": "user", "content": f"Repeat: {_words(chance, 2, 9)}"}]
    if choice.calls:
        said["tool_calls"] = [
            {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(choice.calls)
        ]
        replies = [{"role": "tool", "tool_call_id": call["id"], "content": "21"} for call in said["tool_calls"]]
    return {key: body[key] for key in body.keys() - {"tool_choice"}} | {"messages": [*body["messages"], said, *replies]}


def _words(chance, least, most):
    return Values(chance, held_out=True).text(chance.randint(least, most))


def _dialogue(chance, *tasks):
    return generate(chance, held_out=True, task=chance.choice(tasks or ["facts", "recall", "repeat"])).request


def _sampling(chance):
    rare = {"top_k": 5, "top_p": 0.7, "presence_penalty": 0.6, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
    fields = {"temperature": chance.choice([0.7, 1.0, 1.6]), "seed": chance.getrandbits(64)}
    fields |= {name: value for name, value in rare.items() if chance.random() < 0.2}
    own, minimums = random.Random(fields["seed"]), {"min_p": 0.1, "min_tokens": 40}
    return fields | {name: value for name, value in minimums.items() if own.random() < 0.3}


def _ids(chance, *lengths):
    """These share their openings, which end anywhere between two checkpoints."""
    opening = random.Random(chance.randrange(2)).choices(TEXT_IDS, k=chance.choice(lengths))
    return opening[:-1] + chance.choices(TEXT_IDS, k=1)


def _images(chance):
    def picture():
        size = chance.randint(10, 150), chance.randint(10, 150)
        Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1])).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    content = [{"type": "text", "text": "Describe this image"}, *(picture() for _ in range(chance.randint(1, 2)))]
    return {"messages": [{"role": "user", "content": content}], "logprobs": True}  # the toy's words ignore pictures


def _stop_strings(chance):
    text = _words(chance, 6, 12)
    start = chance.randrange(len(text) // 2, len(text) - 3)
    return {"messages": [{"role": "user", "content": f"Repeat: {text}"}], "stop": [text[start : start + 3], "\0"]}


def _budget(chance):
    return _dialogue(chance) | {"thinking_token_budget": chance.randint(0, 6)}


def _schema(chance):
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": _SCHEMA}}
    return _dialogue(chance) | {"response_format": response_format}


KINDS = {
    "chat": _dialogue,
    "tools": lambda chance: _dialogue(chance, "tool call"),
    "JSON schema": _schema,
    "thinking budget": _budget,
    "images": _images,
    "stop strings": _stop_strings,
    "seeded chat": lambda chance: _dialogue(chance) | _sampling(chance),
    "several answers": lambda chance: _dialogue(chance) | _sampling(chance) | {"n": chance.randint(2, 3)},
    "logprobs": lambda chance: _dialogue(chance) | {"logprobs": True, "top_logprobs": 20, "n": 2},
    "text completion": lambda chance: {"prompt": [_words(chance, 1, 30) for _ in range(2)], "max_tokens": 16},
    "long completion": lambda chance: (
        {"prompt": _ids(chance, 1, 17, 100, 150), "max_tokens": 100, "ignore_eos": True} | _sampling(chance)
    ),
    "long prompt": lambda chance: {"prompt": _ids(chance, 140, 270, 400, 600), "max_tokens": 20, "logprobs": 1},
    "scored prompt": lambda chance: {"prompt": _ids(chance, 2, 40, 130), "max_tokens": 4, "echo": True, "logprobs": 2},
}
