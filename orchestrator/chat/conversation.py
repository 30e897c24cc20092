"""This module defines the conversation that every protocol parses to and every dialect renders, and its rules.

Each part keeps its path in the request as `param`, so that a refusal can name it in the protocol's own terms.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import JsonSize
from kimi_launch.orchestrator.chat.markup import Picture

Json = Mapping[str, Any]

# These are the protocols' words for how much to think, with the four levels that they stand for.
EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "max", "max": "max"}
DEFAULT_EFFORT = "max"


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool is a function that the model may call."""

    name: str
    parameters: Json | None
    strict: bool
    declaration: Json  # It has OpenAI's form, and the prompt shows every field of it.
    param: str
    schema_field: str = "parameters"  # This is the protocol's name for `parameters`.


ToolChoice = Literal["auto", "none", "required"] | Tool


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call is one that the assistant made earlier in the conversation."""

    id: str | None
    name: str
    arguments: str | Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """A message is one turn of the system, the user, the assistant or a tool."""

    role: str
    content: list[str | Picture] = field(default_factory=list)
    name: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    tools: list[Tool] = field(default_factory=list)  # A system message may add these "dynamic" tools part-way.
    param: str = "messages"
    call_id_field: str = "tool_call_id"  # This is the protocol's name for `tool_call_id`.

    def __post_init__(self) -> None:
        if self.tools and self.role != "system":
            raise InvalidRequest(f"{self.param}.tools", "only a system message can declare tools")
        if self.tools and any(self.content):
            raise InvalidRequest(
                f"{self.param}.tools", "a message that declares tools has no content; send two messages"
            )


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A conversation holds all that decides a chat's prompt and grammar. Making one may raise `InvalidRequest`."""

    messages: list[Message]
    partial: Message | None = None  # The answer continues this message, which is not among `messages`.
    tools: list[Tool] = field(default_factory=list)  # The dynamic ones are in their messages.
    offered_tools: list[Tool] | None = None  # If some tools were withdrawn or replaced, these are the ones left.
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    effort: str | None = None  # It is low, medium, high or max, or None if thinking is off.
    thinking_budget: int | None = None  # The reasoning is closed once it has this many tokens.
    response_format: Literal["text", "json_object", "json_schema"] = "text"
    response_schema: Json | None = None
    strict_schema: bool = False  # If it is False, a keyword that cannot be enforced is skipped, and not refused.
    schema_param: str = "response_format.json_schema.schema"
    template_arguments: Json = field(default_factory=dict)  # These are extra variables for a chat template.
    awaits_answer: bool = True  # If it is False, the prompt ends with the last message.
    param: str = "messages"

    def __post_init__(self) -> None:
        if not self.messages and self.partial is None:
            raise InvalidRequest(self.param, "give a list of at least one message")
        self._limit_arguments()
        if self.partial and (self.partial.role != "assistant" or self.partial.tool_calls):
            raise InvalidRequest(
                f"{self.partial.param}.partial", "only an assistant message without tool calls can be continued"
            )
        if self.tool_choice == "required" and not self.all_tools:
            raise InvalidRequest("tool_choice", "a call is required, which needs at least one tool")

    @property
    def all_tools(self) -> list[Tool]:
        """Returns the tools that the answer may call."""
        return [*self.tools, *dynamic_tools(self.messages)] if self.offered_tools is None else self.offered_tools

    @property
    def opened(self) -> Literal["think", "response"] | None:
        """Names the element inside which the answer begins. An empty partial message opens neither."""
        if self.partial is None:
            return "think" if self.effort else "response"
        if any(self.partial.content):
            return "response"
        return "think" if self.partial.reasoning else None

    def _limit_arguments(self) -> None:
        """Arguments are JSON inside strings, which the limits on the request's body did not see."""
        size = JsonSize()
        for message in self.messages:
            for call in message.tool_calls:
                if isinstance(call.arguments, str) and (excess := size.excess(call.arguments.encode(errors="replace"))):
                    raise InvalidRequest(f"{message.param}.tool_calls", f"the arguments up to here hold {excess}")


def dynamic_tools(messages: list[Message]) -> list[Tool]:
    return [tool for message in messages for tool in message.tools]
