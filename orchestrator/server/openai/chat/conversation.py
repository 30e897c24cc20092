"""This module parses an OpenAI chat request into a `Conversation`."""

import re
from collections import Counter
from typing import Literal

from msgspec import UNSET

from kimi_launch.orchestrator.chat.conversation import (
    DEFAULT_EFFORT,
    EFFORTS,
    Conversation,
    Json,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    dynamic_tools,
)
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import limit_depth
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.server.openai.chat import protocol
from kimi_launch.orchestrator.server.pipeline.types import RawObject
from kimi_launch.orchestrator.server.validation import typed, typed_members

_DYNAMIC_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")


def read_conversation(request: Json, *, awaits_answer: bool = True) -> Conversation:
    """Raises `InvalidRequest` with the path of the field at fault."""
    fields = typed_members(request, protocol.ConversationFields)
    messages = [_message(sent, f"messages[{index}]") for index, sent in enumerate(fields.messages)]
    partial = None
    if messages and typed(fields.messages[-1].partial, bool | None, f"{messages[-1].param}.partial"):
        partial = messages.pop()
    tools = _tools(fields.tools, "tools")
    limit_depth(fields.chat_template_kwargs, "chat_template_kwargs")
    response_format, response_schema, strict_schema = _response_format(fields.response_format)
    _check_dynamic_tools(tools, dynamic_tools(messages))
    effort, thinking_budget = _thinking(fields)
    return Conversation(
        messages=messages,
        partial=partial,
        tools=tools,
        tool_choice=_tool_choice(fields, tools + dynamic_tools(messages)),
        parallel_calls=fields.parallel_tool_calls,
        effort=effort,
        thinking_budget=thinking_budget,
        response_format=response_format,
        response_schema=response_schema,
        strict_schema=strict_schema,
        template_arguments=fields.chat_template_kwargs,
        awaits_answer=awaits_answer,
    )


def _message(sent: protocol.ChatMessage, path: str) -> Message:
    content, name = _content(sent.content, f"{path}.content"), sent.name or ""
    tools = _tools(sent.tools, f"{path}.tools") if sent.tools else []
    match sent:
        case protocol.SystemMessage():
            return Message(role="system", content=content, name=name, tools=tools, param=path)
        case protocol.UserMessage():
            return Message(role="user", content=content, name=name, tools=tools, param=path)
        case protocol.ToolMessage():
            name = sent.tool or name
            return Message(
                role="tool", content=content, name=name, tool_call_id=sent.tool_call_id, tools=tools, param=path
            )
        case protocol.AssistantMessage():
            reasoning = sent.reasoning_content or ""
            if not reasoning and sent.reasoning is not None:
                reasoning = typed(sent.reasoning, str, f"{path}.reasoning")
            calls = [_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(sent.tool_calls or [])]
            return Message(
                role="assistant",
                content=content,
                name=name,
                reasoning=reasoning,
                tool_calls=calls,
                tools=tools,
                param=path,
            )


def _content(content: str | list[protocol.ContentPart] | None, path: str) -> list[str | Picture]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{path}[{index}]") for index, part in enumerate(content or [])]


def _part(part: protocol.ContentPart, path: str) -> str | Picture:
    match part:
        case protocol.TextPart():
            return part.text
        case protocol.RefusalPart():
            return part.refusal
        case protocol.ImageUrlPart():
            return _picture(part.image_url, f"{path}.image_url")
        case protocol.BareImagePart():
            if part.image is not UNSET:
                return _picture(part.image, f"{path}.image")
            return _picture(typed(part.image_url, protocol.ImageSource, f"{path}.image_url"), f"{path}.image_url")


def _picture(source: protocol.ImageSource, path: str) -> Picture:
    return Picture(source, path) if isinstance(source, str) else Picture(source.url, f"{path}.url")


def _call(call: protocol.MessageToolCall, path: str) -> ToolCall:
    arguments = call.function.arguments
    if isinstance(arguments, dict):
        limit_depth(arguments, f"{path}.function.arguments")
    return ToolCall(call.id, call.function.name or "", "" if arguments is None else arguments)


def _tools(declarations: list[RawObject], path: str) -> list[Tool]:
    return [_tool(declaration, f"{path}[{index}]") for index, declaration in enumerate(declarations)]


def _tool(declaration: RawObject, path: str) -> Tool:
    tool: protocol.FunctionTool = typed(declaration, protocol.FunctionTool, path)
    limit_depth(declaration, path)
    return Tool(
        name=tool.function.name,
        parameters=tool.function.parameters,
        strict=bool(tool.function.strict),
        declaration=declaration,
        param=f"{path}.function",
    )


def _check_dynamic_tools(tools: list[Tool], dynamic: list[Tool]) -> None:
    """These are the rules of Moonshot's API."""
    declared = Counter(tool.name for tool in (*tools, *dynamic))
    for tool in dynamic:
        if not _DYNAMIC_NAME.fullmatch(tool.name):
            raise InvalidRequest(f"{tool.param}.name", f"a dynamic tool's name must match {_DYNAMIC_NAME.pattern}")
        if declared[tool.name] > 1:
            raise InvalidRequest(f"{tool.param}.name", f"{tool.name!r} is declared more than once")


def _tool_choice(fields: protocol.ConversationFields, tools: list[Tool]) -> ToolChoice:
    choice = fields.tool_choice
    if isinstance(choice, str):
        return choice
    for tool in tools:
        if tool.name == choice.function.name:
            return tool
    raise InvalidRequest("tool_choice.function.name", f"no tool is named {choice.function.name!r:.300}")


def _thinking(fields: protocol.ConversationFields) -> tuple[str | None, int | None]:
    """Returns the effort, which is None if thinking is off, and the budget of tokens."""
    thinking = typed_members(fields.thinking, protocol.Thinking, "thinking.")
    reasoning = typed_members(fields.reasoning, protocol.Reasoning, "reasoning.")
    kwargs = typed_members(fields.chat_template_kwargs, protocol.ThinkingKwargs, "chat_template_kwargs.")
    asked = [
        word for word in (kwargs.thinking_effort, thinking.effort, fields.reasoning_effort, reasoning.effort) if word
    ]
    if kwargs.thinking is not None:
        enabled = kwargs.thinking
    elif kwargs.enable_thinking is not None:
        enabled = kwargs.enable_thinking
    else:
        enabled = thinking.type != "disabled" and reasoning.enabled and "none" not in asked
    if not enabled:
        return None, None
    budgets = (thinking.budget_tokens, fields.thinking_token_budget, reasoning.max_tokens)
    effort = next((EFFORTS[word] for word in asked if word != "none"), DEFAULT_EFFORT)
    return effort, next((budget for budget in budgets if budget is not None and budget >= 0), None)


def _response_format(
    given: protocol.ResponseFormat,
) -> tuple[Literal["text", "json_object", "json_schema"], Json | None, bool]:
    match given:
        case protocol.TextFormat():
            return "text", None, False
        case protocol.JsonObjectFormat():
            return "json_object", None, False
        case protocol.JsonSchemaFormat():
            limit_depth(given.json_schema.schema, "response_format.json_schema.schema")
            return "json_schema", given.json_schema.schema, bool(given.json_schema.strict)
