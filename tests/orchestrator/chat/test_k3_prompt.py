from itertools import groupby

import pytest

from kimi_launch.orchestrator.chat.k3.arguments import split_arguments
from kimi_launch.orchestrator.chat.k3.prompt import render_prompt
from kimi_launch.orchestrator.chat.markup import Control, Picture, picture_opening
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from tests.orchestrator.server.harness import served_model
from tests.support.chats import CHAT_CASES, IDS, closed, ids, opened

USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model():
    return served_model(max_seq_len=4096)


@pytest.mark.parametrize("name", CHAT_CASES)
def test_a_prompt_is_the_one_that_moonshots_encoder_makes(model, name):
    case = CHAT_CASES[name]
    pieces, sizes = render_prompt(read_conversation(case["request"])), iter(case.get("image_sizes", []))
    spelled = []
    for piece in pieces:
        is_picture = isinstance(piece, Picture)
        spelled += [*picture_opening(*next(sizes)), Control.MEDIA_PAD, Control.MEDIA_END] if is_picture else [piece]
    assert [IDS.get(piece, piece) for piece in spelled] == case["pieces"]

    prompt = model.prompt("messages").add(pieces)
    runs = groupby(prompt.token_ids)
    assert [each for token, run in runs for each in ([token] if token == 277 else run)] == case["token_ids"]
    expected = [-(-width // 28) * -(-height // 28) for width, height in case.get("image_sizes", [])]
    assert [image.length for image in prompt.images] == expected
    pads = [at for at, token in enumerate(prompt.token_ids) if token == 277]
    assert pads == [at for image in prompt.images for at in range(image.start, image.start + image.length)]


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "medium"),
        ({"reasoning_effort": "xhigh"}, "max"),
        ({"thinking": {}}, "max"),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "none"}, None),
        ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"thinking": True}}, "max"),
        ({"thinking": {"type": "enabled"}, "chat_template_kwargs": {"thinking": False}}, None),
        ({"thinking": {"effort": "high"}, "chat_template_kwargs": {"thinking_effort": "low"}}, "low"),
    ],
)
def test_the_switches_rank_as_documented(fields, effort):
    assert read_conversation({"messages": [USER], **fields}).effort == effort


def test_a_developer_is_the_system():
    prompts = [render_prompt(read_conversation({"messages": [USER | {"role": r}]})) for r in ("developer", "system")]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(
    ("given", "tail"),
    [
        ({}, []),
        ({"reasoning_content": "r"}, ids(opened("think"), "r")),
        ({"content": "c"}, ids(opened("response"), "c")),
        (
            {"reasoning_content": "r", "content": "c"},
            ids(opened("think"), "r", closed("think"), opened("response"), "c"),
        ),
    ],
)
def test_a_partial_message_is_left_open(given, tail):
    plain = ids(render_prompt(read_conversation({"messages": [USER]})))
    messages = [USER, {"role": "assistant", "partial": True, **given}]
    assert ids(render_prompt(read_conversation({"messages": messages}))) == plain[: -len(opened("think"))] + tail


@pytest.mark.parametrize("text", ['{"a": 1,}', "{,}", '{"a" 1}', "{1: 2}", '{"a": 1', "\u00a0{}", '{"a":' + "[" * 9999])
def test_arguments_that_are_no_object_are_left_whole(text):
    assert split_arguments(text) is None


def test_a_number_of_any_length_keeps_its_spelling():
    assert split_arguments('{"n": ' + "9" * 5000 + "}") == [("n", "number", "9" * 5000)]
