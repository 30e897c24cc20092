"""These structs describe the conversation in an OpenAI chat request, with Moonshot's and vLLM's additions.

A field of type `Any` is read only in some cases, and `read_conversation` checks it then.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from kimi_launch.orchestrator.server.pipeline.types import Effort, NonEmpty, RawObject

Budget = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 means no limit


# Content parts


class ImageUrl(Struct):
    """An image's address is a data URL or an http(s) one."""

    url: NonEmpty


ImageSource = ImageUrl | NonEmpty


class TextPart(Struct, tag="text"):
    """This part of a message is plain text."""

    text: str


class RefusalPart(Struct, tag="refusal"):
    """This part is an earlier refusal of the assistant's, which the prompt shows as text."""

    refusal: str


class ImageUrlPart(Struct, tag="image_url"):
    """This part is an image."""

    image_url: ImageSource


class BareImagePart(Struct, tag="image"):
    """This part is an image in another spelling, whose source may stand under either name."""

    image: ImageSource | UnsetType = UNSET
    image_url: Any = None


ContentPart = TextPart | RefusalPart | ImageUrlPart | BareImagePart


# Tools


class FunctionDefinition(Struct):
    """These are the fields of a function's declaration that the server itself reads."""

    name: NonEmpty
    parameters: RawObject | None = None
    strict: bool | None = None


class FunctionTool(Struct):
    """This is a member of `tools`."""

    type: Literal["function"]
    function: FunctionDefinition


class FunctionCall(Struct):
    """A call names its function, and gives the arguments as JSON text or as an object."""

    name: str | None
    arguments: str | RawObject | None = None


class MessageToolCall(Struct):
    """This is a member of an assistant message's `tool_calls`."""

    function: FunctionCall
    id: str | None = None


class FunctionName(Struct):
    """This names one of the declared functions."""

    name: NonEmpty


class NamedToolChoice(Struct):
    """This `tool_choice` forces a call of one function."""

    type: Literal["function"]
    function: FunctionName


# Messages


class BaseMessage(Struct, tag_field="role", kw_only=True):
    """These are the fields that a message of any role may have."""

    content: str | list[ContentPart] | None = None
    name: str | None = None
    tools: list[RawObject] | None = None  # Each is a `FunctionTool`.
    partial: Any = None  # It is read in the last message.


class SystemMessage(BaseMessage, tag="system"):
    """A system message gives instructions, or declares more tools."""


class DeveloperMessage(SystemMessage, tag="developer"):
    """This is OpenAI's newer name for a system message."""


class UserMessage(BaseMessage, tag="user"):
    """A user message is a turn of the person who is asking."""


class AssistantMessage(BaseMessage, tag="assistant"):
    """An assistant message is an earlier answer, or with `partial` the start of this one."""

    reasoning_content: str | None = None
    reasoning: Any = None  # It is read if `reasoning_content` is empty.
    tool_calls: list[MessageToolCall] | None = None


class ToolMessage(BaseMessage, tag="tool"):
    """A tool message holds the result of a call."""

    tool_call_id: str
    tool: str | None = None  # It outranks `name`.


ChatMessage = SystemMessage | DeveloperMessage | UserMessage | AssistantMessage | ToolMessage


# Response formats


class TextFormat(Struct, tag="text", frozen=True):
    """This `response_format` leaves the answer free."""


class JsonObjectFormat(Struct, tag="json_object"):
    """This `response_format` asks for any JSON object."""


class NamedSchema(Struct):
    """This wraps a JSON schema, which is enforced. Only a `strict` one is refused for a keyword that cannot be."""

    name: NonEmpty
    schema: RawObject
    strict: bool | None = None


class JsonSchemaFormat(Struct, tag="json_schema"):
    """This `response_format` asks for JSON that satisfies a schema."""

    json_schema: NamedSchema


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat


# The request


class Thinking(Struct):
    """This is Moonshot's `thinking` option, with what Anthropic's adds to it."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Budget | None = None
    effort: Effort | None = None
    keep: Literal["all"] = "all"


class Reasoning(Struct):
    """This is OpenRouter's `reasoning` option."""

    enabled: bool = True
    effort: Effort | None = None
    max_tokens: Budget | None = None


class ThinkingKwargs(Struct):
    """These members of `chat_template_kwargs` control thinking, and outrank the request's other switches."""

    thinking_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking: bool | None = None


class ConversationFields(Struct):
    """These are the fields of a chat request that make up its conversation."""

    messages: list[ChatMessage] = []
    tools: list[RawObject] = []  # Each is a `FunctionTool`.
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = TextFormat()
    reasoning_effort: Effort | None = None
    thinking: RawObject = {}  # It is a `Thinking`.
    reasoning: RawObject = {}  # It is a `Reasoning`.
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: RawObject = {}
