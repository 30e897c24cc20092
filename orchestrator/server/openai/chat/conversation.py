"""This module parses an OpenAI chat request into a `Conversation`."""

from typing import Literal

from msgspec import UNSET

from kimi_launch.orchestrator.chat.conversation import Conversation, Json, Message, Tool, ToolCall, dynamic_tools
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import limit_depth
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.server.openai.chat import protocol
from kimi_launch.orchestrator.server.validation import require_unicode, typed, typed_members

# The model knows three levels of effort.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}
_IN_THE_PROMPT = ("tools", "tool_choice", "response_format", "chat_template_kwargs")


def read_conversation(request: Json, *, awaits_answer: bool = True) -> Conversation:
    """Raises `InvalidRequest` with the path of the field at fault."""
    fields = typed_members(request, protocol.ConversationFields)
    messages = [_message(sent, f"messages[{index}]") for index, sent in enumerate(fields.messages)]
    partial = None
    if messages and typed(fields.messages[-1].partial, bool | None, f"{messages[-1].param}.partial"):
        partial = messages.pop()
    tools = _tools(fields.tools, "tools")
    limit_depth(fields.chat_template_kwargs, "chat_template_kwargs")
    response_format, response_schema = _response_format(fields.response_format)
    conversation = Conversation(
        messages=messages,
        partial=partial,
        tools=tools,
        tool_choice=_tool_choice(fields, tools + dynamic_tools(messages)),
        parallel_calls=fields.parallel_tool_calls,
        effort=_effort(fields),
        response_format=response_format,
        response_schema=response_schema,
        template_arguments=fields.chat_template_kwargs,
        awaits_answer=awaits_answer,
    )
    for index, message in enumerate(request["messages"]):
        require_unicode(message, f"messages[{index}]")
    for name in _IN_THE_PROMPT:
        require_unicode(request.get(name), name)
    return conversation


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
    return ToolCall(call.id, call.function.name, "" if arguments is None else arguments)


def _tools(declarations: list[protocol.RawObject], path: str) -> list[Tool]:
    return [_tool(declaration, f"{path}[{index}]") for index, declaration in enumerate(declarations)]


def _tool(declaration: protocol.RawObject, path: str) -> Tool:
    tool: protocol.FunctionTool = typed(declaration, protocol.FunctionTool, path)
    limit_depth(declaration, path)
    return Tool(
        name=tool.function.name,
        parameters=tool.function.parameters,
        strict=bool(tool.function.strict),
        declaration=declaration,
        param=f"{path}.function",
    )


def _tool_choice(fields: protocol.ConversationFields, tools: list[Tool]) -> Literal["auto", "none", "required"] | Tool:
    choice = fields.tool_choice
    if isinstance(choice, str):
        return choice
    for tool in tools:
        if tool.name == choice.function.name:
            return tool
    raise InvalidRequest("tool_choice.function.name", f"no tool is named {choice.function.name!r:.300}")


def _effort(fields: protocol.ConversationFields) -> str | None:
    """Returns None if thinking is off."""
    thinking = typed_members(fields.thinking, protocol.Thinking, "thinking.")
    kwargs = typed_members(fields.chat_template_kwargs, protocol.ThinkingKwargs, "chat_template_kwargs.")
    asked = [word for word in (kwargs.thinking_effort, thinking.effort, fields.reasoning_effort) if word]
    if kwargs.thinking is not None:
        enabled = kwargs.thinking
    elif kwargs.enable_thinking is not None:
        enabled = kwargs.enable_thinking
    else:
        enabled = thinking.type == "enabled" and "none" not in asked
    if not enabled:
        return None
    return next((_EFFORTS[word] for word in asked if word != "none"), "max")


def _response_format(
    given: protocol.ResponseFormat,
) -> tuple[Literal["text", "json_object", "json_schema"], Json | None]:
    match given:
        case protocol.TextFormat():
            return "text", None
        case protocol.JsonObjectFormat():
            return "json_object", None
        case protocol.JsonSchemaFormat():
            limit_depth(given.json_schema.schema, "response_format.json_schema.schema")
            return "json_schema", given.json_schema.schema
