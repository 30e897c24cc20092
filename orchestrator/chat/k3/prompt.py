"""This module renders a conversation in K3's markup.

The notes' wording is part of the format, because the model was trained on it.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from kimi_launch.orchestrator.chat.conversation import Conversation, Message, Tool, ToolCall
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.k3.arguments import split_arguments
from kimi_launch.orchestrator.chat.markup import Control, Piece, close_tag, element, open_tag
from kimi_launch.orchestrator.chat.tool_results import pair_results

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_DYNAMIC_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n"

_CANONICAL = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True)
_END_OF_MESSAGE = [*close_tag("message"), Control.END_OF_MESSAGE]


def render_prompt(conversation: Conversation) -> list[Piece]:
    """Returns the prompt, up to the point at which the model takes over."""
    return [piece for piece in prompt_pieces(conversation) if piece != ""]


def prompt_pieces(conversation: Conversation) -> Iterator[Piece]:
    """Yields the prompt as it is read, since a small request can have one long name or tool repeated without end."""
    if conversation.tools:
        yield from _declaration(_TOOLS, conversation.tools)
    if conversation.effort:
        yield from _note("thinking-effort", _EFFORT.format(conversation.effort))
    yield from _history(conversation.messages, thinking=conversation.effort is not None)
    if isinstance(choice := conversation.tool_choice, str) and choice in _TOOL_CHOICES:
        yield from _note("tool-choice", _TOOL_CHOICES[choice])
    if conversation.response_format != "text":
        schema = "" if conversation.response_schema is None else _SCHEMA + _fenced(conversation.response_schema)
        yield from _note("response-format", _FORMAT.format(conversation.response_format) + schema)
    if conversation.awaits_answer:
        yield from [*open_tag("message", role="assistant"), *answer_opening(conversation)]


def answer_opening(conversation: Conversation) -> list[Piece]:
    """Returns the part of the assistant's message that is in the prompt."""
    partial = conversation.partial
    if partial is None:
        return open_tag("think" if conversation.effort else "response")
    pieces = [*open_tag("think"), partial.reasoning] if partial.reasoning else []
    if conversation.opened == "response":
        pieces += [*(close_tag("think") if pieces else []), *open_tag("response"), *partial.content]
    return pieces


def render_turn(message: Message, thinking: bool) -> list[Piece]:
    """Returns what the model generates to say `message`, which is all that follows the first tag of its body."""
    pieces = [message.reasoning, *close_tag("think"), *open_tag("response")] if thinking else []
    pieces += [*message.content, *close_tag("response")]
    if message.tool_calls:
        calls = (_call(call, index) for index, call in enumerate(message.tool_calls, 1))
        pieces += element("tools", [piece for call in calls for piece in call])
    return pieces + _END_OF_MESSAGE


def _history(messages: list[Message], *, thinking: bool) -> Iterator[Piece]:
    calls, pairs = [call for message in messages for call in message.tool_calls], pair_results(messages)
    latest_calls: list[ToolCall] = []  # of the latest assistant message
    results = 0  # since that message
    for are_results, numbered_run in groupby(enumerate(messages), lambda numbered: numbered[1].role == "tool"):
        run = list(numbered_run)
        if are_results:
            paired = {index: calls[pairs[index]] for index, _ in run if index in pairs}
            by_id = all(
                each.tool_call_id and index in paired and paired[index].id == each.tool_call_id for index, each in run
            )
            # As in the checkpoint's own encoder, one unknown id makes the whole run go by position.
            for index, message in sorted(run, key=lambda numbered: pairs[numbered[0]]) if by_id else run:
                in_place = latest_calls[results] if results < len(latest_calls) else paired.get(index)
                name = (paired[index].name or message.name) if by_id else _name_by_position(message, in_place)
                results += 1
                yield from _message([*message.content], role="tool", tool=name, index=str(results))
            continue
        for _, message in run:
            attributes = {"role": message.role} | ({"name": message.name} if message.name else {})
            if message.tools:
                yield from _declaration(_DYNAMIC_TOOLS, message.tools)
            elif message.role == "assistant":
                latest_calls, results = message.tool_calls, 0
                yield from open_tag("message", **attributes)
                yield from open_tag("think" if thinking else "response")
                yield from render_turn(message, thinking)
            else:
                yield from _message([*message.content], **attributes)


def _name_by_position(result: Message, call: ToolCall | None) -> str:
    if result.name:
        return result.name
    if call is None:
        reason = "this result cannot be matched to a call; send back the assistant's turn with its calls"
        raise InvalidRequest(f"{result.param}.{result.call_id_field}", reason)
    return call.name


def _call(call: ToolCall, index: int) -> list[Piece]:
    arguments = split_arguments(call.arguments)
    if arguments is None:
        body = element("json", [str(call.arguments)], type="object")
    else:
        body = [piece for key, kind, text in arguments for piece in element("argument", [text], key=key, type=kind)]
    return element("call", body, tool=call.name, index=str(index))


def _declaration(heading: str, tools: list[Tool]) -> list[Piece]:
    return _note("tool-declare", heading + _fenced([tool.declaration for tool in tools]))


def _fenced(value: Any) -> str:
    return f"```json\n{''.join(_CANONICAL.iterencode(value))}\n```"  # in parts, so as to let go of the GIL


def _note(kind: str, text: str) -> list[Piece]:
    return _message([text], role="system", type=kind)


def _message(body: list[Piece], **attributes: str) -> list[Piece]:
    return [*open_tag("message", **attributes), *body, *_END_OF_MESSAGE]
