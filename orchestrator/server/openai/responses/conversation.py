"""This module parses a Responses request into a `Conversation`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from kimi_launch.orchestrator.chat.conversation import (
    DEFAULT_EFFORT,
    EFFORTS,
    Conversation,
    Json,
    Message,
    ToolCall,
    ToolChoice,
)
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import limit_depth
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.server.openai.responses import protocol
from kimi_launch.orchestrator.server.openai.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, Toolbox, function_name
from kimi_launch.orchestrator.server.pipeline.history import History
from kimi_launch.orchestrator.server.pipeline.types import RawObject
from kimi_launch.orchestrator.server.validation import typed, typed_members

PlacedItem = tuple[protocol.Item, str]  # The string is the item's path.

# This stands for a file in a tool's output, since a refusal would come back on every later turn.
_NO_FILE = "[this model cannot read a file or a recording; give its text, or its pages as images]"


def read_conversation(request: Json, toolbox: Toolbox) -> Conversation:
    """Raises `InvalidRequest` with the path of the field at fault."""
    fields = typed_members(request, protocol.ConversationFields)
    history, items = History(), list(_items(fields.input))
    tools = list(toolbox.convert(fields.tools, "tools"))
    searchable = toolbox.callee(TOOL_SEARCH).item_type == "tool_search_call"  # If not, nothing would load a tool.
    for tool, deferred in tools:
        history.declare(tool, deferred=deferred and searchable)
    if fields.instructions:
        history.add(Message(role="system", content=[fields.instructions], param="instructions"))
    for is_turn, run in groupby(items, lambda placed: _is_assistants(placed[0])):
        if is_turn:
            _add_turns(history, run)
        else:
            for item, path in run:
                _add_item(history, toolbox, item, path)
    tool_choice = _tool_choice(history, fields.tool_choice)
    updates = [(item, f"{path}.") for item, path in items if isinstance(item, protocol.ConfigurationUpdate)]
    settings = [*reversed(updates), (protocol.ConfigurationUpdate(fields.reasoning, fields.text), "")]
    response_format, schema, strict, schema_param = _response_format(settings)
    return Conversation(
        messages=history.messages(),
        tools=history.tools,
        offered_tools=history.offered_tools,
        tool_choice=tool_choice,
        parallel_calls=fields.parallel_tool_calls,
        effort=_effort(update for update, _ in settings),
        response_format=response_format,
        response_schema=schema,
        strict_schema=strict,
        schema_param=schema_param,
        param="input",
    )


def _items(given: str | list[RawObject]) -> Iterator[PlacedItem]:
    if isinstance(given, str):
        yield protocol.Message("user", given), "input"
        return
    for index, raw in enumerate(given):
        kind, path = raw.get("type") or "message", f"input[{index}]"
        if kind == "item_reference":
            raise InvalidRequest(f"{path}.type", "this server stores no items; send each whole, as with `store: false`")
        if kind in protocol.SKIPPED_ITEMS:
            continue
        item = typed(raw | {"type": kind}, protocol.Item, path)
        if not (isinstance(item, protocol.ToolSearchCall) and item.call_id is None):
            yield item, path


def _is_assistants(item: protocol.Item) -> bool:
    if isinstance(item, protocol.Message):
        return item.role == "assistant"
    return isinstance(item, protocol.ReasoningItem | protocol.Call)


def _add_turns(history: History, items: Iterable[PlacedItem]) -> None:
    """Joins adjacent items of the assistant's into one turn. Reasoning that follows an answer begins the next."""
    turns: list[list[PlacedItem]] = [[]]
    for item, path in items:
        if isinstance(item, protocol.ReasoningItem) and turns[-1] and isinstance(turns[-1][-1][0], protocol.Message):
            turns.append([])
        turns[-1].append((item, path))
    for turn in turns:
        history.add(_turn(turn))


def _turn(items: list[PlacedItem]) -> Message:
    content: list[str | Picture] = []
    reasoning, calls = [], []
    for item, path in items:
        match item:
            case protocol.Message():
                content += _content(item.content, f"{path}.content")
            case protocol.ReasoningItem():
                reasoning += [part.text for part in item.content or item.summary or []]
            case protocol.FunctionCall():
                calls.append(ToolCall(item.call_id, function_name(item.name, item.namespace), item.arguments))
            case protocol.CustomToolCall():
                name = function_name(item.name, item.namespace)
                calls.append(ToolCall(item.call_id, name, {CUSTOM_INPUT: item.input}))
            case protocol.ToolSearchCall():
                limit_depth([item.arguments], f"{path}.arguments")
                calls.append(ToolCall(item.call_id, TOOL_SEARCH, item.arguments))
    return Message(role="assistant", content=content, reasoning="".join(reasoning), tool_calls=calls, param=items[0][1])


def _add_item(history: History, toolbox: Toolbox, item: protocol.Item, path: str) -> None:
    match item:
        case protocol.Message():
            role = "user" if item.role == "user" else "system"
            history.add(Message(role=role, content=_content(item.content, f"{path}.content"), param=path))
        case protocol.AgentMessage():
            content = _content(item.content, f"{path}.content")
            history.add(Message(role="user", content=content, name=item.author, param=path))
        case protocol.FunctionCallOutput():
            name = function_name(item.name, item.namespace) if item.name else ""
            history.add(_result(item.call_id, _content(item.output, f"{path}.output"), name, path))
        case protocol.AdditionalTools():
            for tool, _ in toolbox.convert(item.tools, f"{path}.tools"):
                history.define(tool)
            history.declare_loaded()
        case protocol.ToolSearchOutput():
            found = [tool for tool, _ in toolbox.convert(item.tools, f"{path}.tools")]
            for tool in found:
                history.define(tool)
            if item.call_id is not None:
                history.add(_result(item.call_id, [f"{tool.name}\n" for tool in found], TOOL_SEARCH, path))


def _result(call_id: str | None, content: list[str | Picture], name: str, path: str) -> Message:
    return Message(role="tool", content=content, name=name, tool_call_id=call_id, param=path, call_id_field="call_id")


def _content(content: protocol.Content | protocol.Output, path: str) -> list[str | Picture]:
    if isinstance(content, str):
        return [content]
    parts: list[str | Picture] = []
    for index, part in enumerate(content):
        if isinstance(part, protocol.InputImage):
            parts.append(Picture(part.image_url, f"{path}[{index}].image_url"))
        elif isinstance(part, protocol.InputFile):
            parts.append(_NO_FILE)
        else:
            parts.append(part.refusal if isinstance(part, protocol.Refusal) else part.text)
    return parts


def _tool_choice(
    history: History, choice: Literal["auto", "none", "required"] | protocol.NamedToolChoice
) -> ToolChoice:
    if isinstance(choice, str):
        return choice
    return history.require_tool(function_name(choice.name, choice.namespace), "tool_choice.name")


def _effort(settings: Iterable[protocol.ConfigurationUpdate]) -> str | None:
    """Takes the first setting that has an effort. Returns None if thinking is off."""
    asked = next((each.reasoning.effort for each in settings if each.reasoning and each.reasoning.effort), None)
    return None if asked == "none" else EFFORTS[asked or DEFAULT_EFFORT]


def _response_format(
    settings: Iterable[tuple[protocol.ConfigurationUpdate, str]],
) -> tuple[Literal["text", "json_object", "json_schema"], Json | None, bool, str]:
    """Takes the first setting that has a format. Returns its kind, its schema, whether that is strict, and its path."""
    formats = ((each.text.format, prefix) for each, prefix in settings if each.text and each.text.format)
    given, prefix = next(formats, (None, ""))
    param = f"{prefix}text.format.schema"
    if isinstance(given, protocol.JsonSchemaFormat):
        limit_depth(given.schema, param)
        return "json_schema", given.schema, bool(given.strict), param
    return "json_object" if isinstance(given, protocol.JsonObjectFormat) else "text", None, False, param
