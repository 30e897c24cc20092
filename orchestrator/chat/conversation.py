"""A chat request's messages and switches, checked and in one spelling."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import JsonSize
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.chat.values import Json, limit_depth, objects, one_of, optional, required

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
_DYNAMIC_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Json | None
    strict: bool
    declaration: Json  # as it was sent, for the prompt shows every field
    param: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str | Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    role: str
    content: list[str | Picture] = field(default_factory=list)
    name: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    tools: list[Tool] = field(default_factory=list)  # dynamic ones, on a system message
    param: str = "messages"


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    partial: Message | None  # the start of the answer, which is not among `messages`
    tools: list[Tool]  # without the dynamic ones
    tool_choice: str | Tool  # auto, none, required, or the one to call
    parallel_calls: bool
    effort: str | None  # None: thinking is off
    response_format: str  # text, json_object or json_schema
    response_schema: Json | None
    template_arguments: Json  # `chat_template_kwargs`
    awaits_answer: bool = True  # else the prompt ends with the last message

    @property
    def all_tools(self) -> list[Tool]:
        return [*self.tools, *(tool for message in self.messages for tool in message.tools)]

    @property
    def opened(self) -> Literal["think", "response"] | None:
        """The element inside which the answer begins. None: an empty partial message, which opens neither."""
        if self.partial is None:
            return "think" if self.effort else "response"
        return "response" if any(self.partial.content) else "think" if self.partial.reasoning else None


def read_conversation(request: Json) -> Conversation:
    """Raises `InvalidRequest`."""
    messages = [_message(*each) for each in objects(request, "messages")]
    if not messages:
        raise InvalidRequest("messages", "give a list of at least one message")
    _limit_arguments(messages)
    partial = messages.pop() if _is_partial(request["messages"][-1], messages[-1]) else None
    tools = [_tool(*each) for each in objects(request, "tools")]
    dynamic = [tool for message in messages for tool in message.tools]
    _check_dynamic(dynamic, tools)
    template_arguments = optional(request, "chat_template_kwargs", dict) or {}
    limit_depth(template_arguments, "chat_template_kwargs")
    response_format, schema = _response_format(request)
    return Conversation(
        messages=messages,
        partial=partial,
        tools=tools,
        tool_choice=_tool_choice(request, tools + dynamic),
        parallel_calls=optional(request, "parallel_tool_calls", bool) is not False,
        effort=_effort(request, template_arguments),
        response_format=response_format,
        response_schema=schema,
        template_arguments=template_arguments,
    )


def _message(given: Json, where: str) -> Message:
    role = ROLES[one_of(given, "role", ROLES, where, needed=True) or ""]
    content, tools = _content(given, where), [_tool(*each) for each in objects(given, "tools", where)]
    if tools and role != "system":
        raise InvalidRequest(f"{where}.tools", "only a system message can declare tools")
    if tools and any(content):
        raise InvalidRequest(f"{where}.tools", "a message that declares tools has no content; send two messages")
    name = optional(given, "name", str, where) or ""
    if role == "tool":
        call_id, name = required(given, "tool_call_id", str, where), optional(given, "tool", str, where) or name
        return Message(role=role, content=content, name=name, tool_call_id=call_id, param=where)
    if role != "assistant":
        return Message(role=role, content=content, name=name, tools=tools, param=where)
    return Message(
        role=role,
        content=content,
        name=name,
        reasoning=optional(given, "reasoning_content", str, where) or optional(given, "reasoning", str, where) or "",
        tool_calls=[_call(*each) for each in objects(given, "tool_calls", where)],
        param=where,
    )


def _content(message: Json, where: str) -> list[str | Picture]:
    content = message.get("content")
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | None):
        raise InvalidRequest(f"{where}.content", "it must be a string, a list of parts or null")
    return [_part(*each) for each in objects(message, "content", where)]


def _part(part: Json, where: str) -> str | Picture:
    kind = one_of(part, "type", ("text", "refusal", "image_url", "image"), where, needed=True)
    if kind in ("text", "refusal"):
        if (text := optional(part, kind, str, where)) is None:
            raise InvalidRequest(f"{where}.{kind}", "this field is required, as a string")
        return text
    key = "image" if kind == "image" and "image" in part else "image_url"
    if isinstance(source := part.get(key), dict):
        return Picture(required(source, "url", str, f"{where}.{key}"), f"{where}.{key}.url")
    return Picture(required(part, key, str, where), f"{where}.{key}")


def _call(call: Json, where: str) -> ToolCall:
    function = required(call, "function", dict, where)
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        limit_depth(arguments, f"{where}.function.arguments")
    else:
        arguments = optional(function, "arguments", str, f"{where}.function") or ""
    return ToolCall(optional(call, "id", str, where), required(function, "name", str, f"{where}.function"), arguments)


def _limit_arguments(messages: list[Message]) -> None:
    """They are JSON inside strings, which the body's limits did not see."""
    size = JsonSize()
    for message in messages:
        for call in message.tool_calls:
            if isinstance(call.arguments, str) and (excess := size.excess(call.arguments.encode(errors="replace"))):
                raise InvalidRequest(f"{message.param}.tool_calls", f"the arguments up to here hold {excess}")


def _is_partial(given: Json, last: Message) -> bool:
    if not optional(given, "partial", bool, last.param):
        return False
    if last.role != "assistant" or last.tool_calls:
        raise InvalidRequest(f"{last.param}.partial", "only an assistant message without tool calls can be continued")
    return True


def _tool(tool: Json, where: str) -> Tool:
    one_of(tool, "type", ("function",), where, needed=True)
    function, inside = required(tool, "function", dict, where), f"{where}.function"
    limit_depth(tool, where)
    return Tool(
        name=required(function, "name", str, inside),
        parameters=optional(function, "parameters", dict, inside),
        strict=bool(optional(function, "strict", bool, inside)),
        declaration=tool,
        param=inside,
    )


def _check_dynamic(dynamic: list[Tool], others: list[Tool]) -> None:
    declared = Counter(tool.name for tool in dynamic + others)
    for tool in dynamic:
        if not _DYNAMIC_NAME.fullmatch(tool.name):
            raise InvalidRequest(f"{tool.param}.name", f"a dynamic tool's name must match {_DYNAMIC_NAME.pattern}")
        if declared[tool.name] > 1:
            raise InvalidRequest(f"{tool.param}.name", f"{tool.name!r} is declared more than once")


def _tool_choice(request: Json, tools: list[Tool]) -> str | Tool:
    named = request.get("tool_choice")
    if not isinstance(named, dict):
        word = one_of(request, "tool_choice", ("auto", "none", "required")) or "auto"
        if word == "required" and not tools:
            raise InvalidRequest("tool_choice", "`required` needs at least one tool")
        return word
    one_of(named, "type", ("function",), "tool_choice", needed=True)
    name = required(required(named, "function", dict, "tool_choice"), "name", str, "tool_choice.function")
    for tool in tools:
        if tool.name == name:
            return tool
    raise InvalidRequest("tool_choice.function.name", f"no tool is named {name!r:.300}")


def _effort(request: Json, template_arguments: Json) -> str | None:
    thinking, words = optional(request, "thinking", dict) or {}, ("none", *EFFORTS)
    one_of(thinking, "keep", ("all",), "thinking")
    asked = [  # the first outranks the others
        one_of(template_arguments, "thinking_effort", words, "chat_template_kwargs"),
        one_of(thinking, "effort", words, "thinking"),
        one_of(request, "reasoning_effort", words),
    ]
    on = one_of(thinking, "type", ("enabled", "disabled"), "thinking") != "disabled" and "none" not in asked
    for key in ("enable_thinking", "thinking"):
        if (forced := optional(template_arguments, key, bool, "chat_template_kwargs")) is not None:
            on = forced
    return next((EFFORTS[word] for word in asked if word in EFFORTS), "max") if on else None


def _response_format(request: Json) -> tuple[str, Json | None]:
    given = optional(request, "response_format", dict)
    if given is None:
        return "text", None
    kind = one_of(given, "type", ("text", "json_object", "json_schema"), "response_format", needed=True) or ""
    if kind != "json_schema":
        return kind, None
    wrapper, where = required(given, "json_schema", dict, "response_format"), "response_format.json_schema"
    required(wrapper, "name", str, where)
    optional(wrapper, "strict", bool, where)
    schema = required(wrapper, "schema", dict, where)
    limit_depth(schema, f"{where}.schema")
    return kind, schema
