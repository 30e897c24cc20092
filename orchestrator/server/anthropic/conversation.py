"""This module parses a Messages request into a `Conversation`."""

from collections.abc import Iterable

from kimi_launch.orchestrator.chat.conversation import (
    DEFAULT_EFFORT,
    EFFORTS,
    Conversation,
    Json,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import limit_depth
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.server.anthropic import protocol
from kimi_launch.orchestrator.server.anthropic.content import parts, typed_blocks
from kimi_launch.orchestrator.server.pipeline.history import History, function_tool
from kimi_launch.orchestrator.server.pipeline.types import RawObject
from kimi_launch.orchestrator.server.validation import typed, typed_members

# Claude Code begins its system prompt with this and a fingerprint, which would keep the rest from being shared.
_BILLING_HEADER = "x-anthropic-billing-header"


def read_conversation(request: Json) -> Conversation:
    """Raises `InvalidRequest` with the path of the field at fault."""
    fields = typed_members(request, protocol.ConversationFields)
    if not fields.messages:
        raise InvalidRequest("messages", "give a list of at least one message")
    history = History()
    _declare_tools(history, fields.tools)
    system = [fields.system] if isinstance(fields.system, str) else [block.text for block in fields.system]
    _add_instructions(history, system, "system")
    partial = _add_messages(history, fields.messages)
    tool_choice = _tool_choice(history, fields.tool_choice)
    effort = _effort(fields)
    schema, schema_param = _response_schema(fields)
    return Conversation(
        messages=history.messages(),
        partial=partial,
        tools=history.tools,
        offered_tools=history.offered_tools,
        tool_choice=tool_choice,
        parallel_calls=not fields.tool_choice.disable_parallel_tool_use,
        effort=effort,
        thinking_budget=fields.thinking.budget_tokens if effort else None,
        response_format="text" if schema is None else "json_schema",
        response_schema=schema,
        schema_param=schema_param,
    )


def _add_messages(history: History, messages: list[protocol.Message]) -> Message | None:
    """Returns the last message, and leaves it out of the history, if the answer is to continue it."""
    last_user = max((index for index, sent in enumerate(messages) if sent.role == "user"), default=-1)
    for index, sent in enumerate(messages):
        path = f"messages[{index}]"
        if sent.role == "user":
            _add_user(history, sent, path)
        elif sent.role == "system":
            _add_system(history, sent, path, cleared=sent.clear_at == "next_user_message" and index < last_user)
        else:
            turn = _assistant(sent, path)
            if index == len(messages) - 1 and not turn.tool_calls:
                return turn
            history.add(turn)
    return None


def _add_user(history: History, sent: protocol.Message, path: str) -> None:
    content: list[str | Picture] = []
    has_results = False
    for block, place in typed_blocks(sent.content, protocol.UserBlock, f"{path}.content"):
        if isinstance(block, protocol.ToolResultBlock):
            _add_result(history, block, place)
            has_results = True
        else:
            content += parts(block, place)
    if any(content) or not has_results:
        history.add(Message(role="user", content=content, param=path))


def _add_result(history: History, result: protocol.ToolResultBlock, path: str) -> None:
    content: list[str | Picture] = []
    for block, place in typed_blocks(result.content or [], protocol.ResultBlock, f"{path}.content"):
        if isinstance(block, protocol.ToolReferenceBlock):
            history.load(block.tool_name)
            content.append(f"{block.tool_name}\n")
        else:
            content += parts(block, place, in_result=True)
    history.add(
        Message(role="tool", content=content, tool_call_id=result.tool_use_id, param=path, call_id_field="tool_use_id")
    )


def _add_system(history: History, sent: protocol.Message, path: str, *, cleared: bool) -> None:
    """A message that is cleared loses its text. Its changes of tools last."""
    blocks = list(typed_blocks(sent.content, protocol.SystemBlock, f"{path}.content"))
    if not cleared:
        _add_instructions(history, (block.text for block, _ in blocks if isinstance(block, protocol.TextBlock)), path)
    for block, place in blocks:
        match block:
            case protocol.ToolRemovalBlock():
                history.withdraw(block.tool.name, place)
            case protocol.ToolAdditionBlock(protocol.ToolReference(name)):
                history.load(name)
            case protocol.ToolAdditionBlock(protocol.InlineTool(definition)) if not _is_hosted(definition):
                history.define(_tool(definition, f"{place}.tool.definition"))
    history.declare_loaded()


def _add_instructions(history: History, texts: Iterable[str], path: str) -> None:
    content: list[str | Picture] = [
        text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts
    ]
    if any(content):
        history.add(Message(role="system", content=content, param=path))


def _assistant(sent: protocol.Message, path: str) -> Message:
    content: list[str | Picture] = []
    reasoning, calls = [], []
    for block, place in typed_blocks(sent.content, protocol.AssistantBlock, f"{path}.content"):
        match block:
            case protocol.TextBlock():
                content.append(block.text)
            case protocol.ThinkingBlock():
                reasoning.append(block.thinking)
            case protocol.ToolUseBlock():
                limit_depth(block.input, f"{place}.input")
                calls.append(ToolCall(block.id, block.name, block.input))
    return Message(role="assistant", content=content, reasoning="".join(reasoning), tool_calls=calls, param=path)


def _declare_tools(history: History, definitions: list[RawObject]) -> None:
    """If the search for deferred tools was left to the server, nothing would load them, so none is deferred."""
    hosted_search = any(str(each.get("type")).startswith("tool_search_tool") for each in definitions)
    for index, definition in enumerate(definitions):
        if not _is_hosted(definition):
            tool = _tool(definition, f"tools[{index}]")
            history.declare(tool, deferred=bool(definition.get("defer_loading")) and not hosted_search)


def _is_hosted(definition: RawObject) -> bool:
    """A tool with a dated type, such as `web_search_20250305`, has a schema that only Anthropic's models know."""
    return isinstance(kind := definition.get("type"), str) and kind not in ("custom", "function")


def _tool(definition: RawObject, path: str) -> Tool:
    tool: protocol.ToolDefinition = typed(definition, protocol.ToolDefinition, path)
    limit_depth(definition, path)
    details = {"description": tool.description, "strict": tool.strict, "input_examples": tool.input_examples}
    return function_tool(tool.name, tool.input_schema, path, schema_field="input_schema", **details)


def _tool_choice(history: History, choice: protocol.ToolChoice) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise InvalidRequest("tool_choice.name", "this field is required")
    return history.require_tool(choice.name, "tool_choice.name")


def _effort(fields: protocol.ConversationFields) -> str | None:
    """The latest system message that sets an effort outranks the request. Returns None if thinking is off."""
    configs = [fields.output_config, *(sent.output_config for sent in fields.messages if sent.role == "system")]
    asked = next((config.effort for config in reversed(configs) if config and config.effort), DEFAULT_EFFORT)
    return EFFORTS[asked] if fields.thinking.type in ("enabled", "adaptive") and asked != "none" else None


def _response_schema(fields: protocol.ConversationFields) -> tuple[Json | None, str]:
    given, param = fields.output_config.format, "output_config.format.schema"
    if given is None:
        given, param = fields.output_format, "output_format.schema"
    if given is None:
        return None, param
    limit_depth(given.schema, param)
    return given.schema, param
