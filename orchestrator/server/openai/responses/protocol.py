"""These structs describe the conversation in a request to OpenAI's Responses API, with the items that Codex adds.

Lists of items and tools stay raw here, because some of their members are skipped unread.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kimi_launch.orchestrator.server.pipeline.types import Effort, NonEmpty, RawObject

MAX_NAMESPACE_CHARS = 256  # The name is copied into each member's.

# These record what OpenAI's own servers did with a hosted tool.
SKIPPED_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
)


# Content parts


class InputText(Struct, tag="input_text"):
    """This part is plain text."""

    text: str


class OutputText(InputText, tag="output_text"):
    """This part is text of the assistant's."""


class Refusal(Struct, tag="refusal"):
    """This part is an earlier refusal of the assistant's, which the prompt shows as text."""

    refusal: str


class InputImage(Struct, tag="input_image"):
    """This part is an image, whose address is a data URL or an http(s) one."""

    image_url: NonEmpty


class InputFile(Struct, tag="input_file"):
    """This part is a file, which the model cannot read."""


class InputAudio(InputFile, tag="input_audio"):
    """This part is a recording, which the model cannot hear."""


Content = str | list[InputText | OutputText | Refusal | InputImage]
Output = str | list[InputText | OutputText | Refusal | InputImage | InputFile | InputAudio]


class ReasoningText(Struct):
    """This is a part of a reasoning item's content or summary."""

    text: str


# Tools


class FunctionTool(Struct, tag="function"):
    """This tool takes JSON arguments."""

    name: NonEmpty
    description: str | None = None
    parameters: RawObject | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class CustomFormat(Struct):
    """This describes the text that a custom tool takes."""

    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(Struct, tag="custom"):
    """This tool takes free text."""

    name: NonEmpty
    description: str | None = None
    format: CustomFormat | None = None
    defer_loading: bool | None = None


class NamespaceTool(Struct, tag="namespace"):
    """A namespace groups tools, whose names need be unique only within it."""

    name: Annotated[str, Meta(min_length=1, max_length=MAX_NAMESPACE_CHARS)]
    tools: list[FunctionTool | CustomTool]
    description: str | None = None


class ToolSearchTool(Struct, tag="tool_search"):
    """This tool finds deferred tools. It is skipped unless the client runs it."""

    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: RawObject | None = None


ClientTool = FunctionTool | CustomTool | NamespaceTool | ToolSearchTool
CLIENT_TOOL_TYPES = ("function", "custom", "namespace", "tool_search")


class NamedToolChoice(Struct):
    """This `tool_choice` forces a call of one tool."""

    type: Literal["function", "custom"]
    name: NonEmpty
    namespace: str | None = None


# Options


class Reasoning(Struct, frozen=True):
    """This sets the effort of thinking."""

    effort: Effort | None = None


class TextFormat(Struct, tag="text"):
    """This format leaves the answer free."""


class JsonObjectFormat(Struct, tag="json_object"):
    """This format asks for any JSON object."""


class JsonSchemaFormat(Struct, tag="json_schema"):
    """This format asks for JSON that satisfies a schema."""

    schema: RawObject
    strict: bool | None = None


class Text(Struct, frozen=True):
    """This sets the format of the answer."""

    format: TextFormat | JsonObjectFormat | JsonSchemaFormat | None = None


# Input items


class Message(Struct, tag="message"):
    """A message is a turn of any role. An item without a type is one."""

    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class AgentMessage(Struct, tag="agent_message"):
    """This is a message from another of Codex's agents."""

    author: str
    content: Content


class ReasoningItem(Struct, tag="reasoning"):
    """This item is earlier reasoning. Its summary is read if it has no content."""

    content: list[ReasoningText] | None = None
    summary: list[ReasoningText] | None = None


class FunctionCall(Struct, tag="function_call"):
    """This item is an earlier call of a function."""

    name: str
    arguments: str
    call_id: str | None = None
    namespace: str | None = None


class CustomToolCall(Struct, tag="custom_tool_call"):
    """This item is an earlier call of a custom tool."""

    name: str
    input: str
    call_id: str | None = None
    namespace: str | None = None


class ToolSearchCall(Struct, tag="tool_search_call"):
    """This item is an earlier search for tools. One that the server ran has no call id."""

    arguments: str | RawObject
    call_id: str | None = None


class FunctionCallOutput(Struct, tag="function_call_output"):
    """This item holds the result of a call."""

    output: Output
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class CustomToolCallOutput(FunctionCallOutput, tag="custom_tool_call_output"):
    """This item holds the result of a call of a custom tool."""


class ToolSearchOutput(Struct, tag="tool_search_output"):
    """This item offers the tools that a search has found, from there on."""

    tools: list[RawObject]
    call_id: str | None = None


class AdditionalTools(Struct, tag="additional_tools"):
    """This item offers more tools from there on."""

    tools: list[RawObject]


class ConfigurationUpdate(Struct, tag="configuration_update"):
    """This item outranks the request's options of the same names."""

    reasoning: Reasoning | None = None
    text: Text | None = None
    tools: None = None


Call = FunctionCall | CustomToolCall | ToolSearchCall
Item = (
    Message
    | AgentMessage
    | ReasoningItem
    | Call
    | FunctionCallOutput
    | CustomToolCallOutput
    | ToolSearchOutput
    | AdditionalTools
    | ConfigurationUpdate
)


class ConversationFields(Struct):
    """These are the fields of a Responses request that make up its conversation."""

    input: str | list[RawObject]
    instructions: str | None = None
    tools: list[RawObject] = []
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
