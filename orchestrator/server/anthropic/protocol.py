"""These structs describe the conversation in a request to Anthropic's Messages API.

Lists of blocks and tools stay raw here, because some of their members are skipped unread.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from kimi_launch.orchestrator.server.pipeline.types import Effort, NonEmpty, RawObject

Blocks = str | list[RawObject]

# Only Anthropic's own servers can make or read these blocks.
SKIPPED_BLOCKS = (
    "redacted_thinking",
    "server_tool_use",
    "web_search_tool_result",
    "web_fetch_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "advisor_tool_result",
    "mcp_tool_use",
    "mcp_tool_result",
)


# Content blocks


class Base64Source(Struct, tag="base64"):
    """This source holds a file's bytes."""

    media_type: NonEmpty
    data: NonEmpty


class UrlSource(Struct, tag="url"):
    """This source is a file's address."""

    url: NonEmpty


class TextSource(Struct, tag="text"):
    """This source holds a document's plain text."""

    data: str


class TextBlock(Struct, tag="text"):
    """This block is plain text."""

    text: str


class ImageBlock(Struct, tag="image"):
    """This block is an image."""

    source: Base64Source | UrlSource


class ContentSource(Struct, tag="content"):
    """This source holds a document as text and images."""

    content: str | list[TextBlock | ImageBlock]


class DocumentBlock(Struct, tag="document"):
    """This block is a document. One that is given as a file is a PDF."""

    source: TextSource | ContentSource | Base64Source | UrlSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(Struct, tag="search_result"):
    """This block is a passage that the client has found."""

    source: str
    title: str
    content: list[TextBlock]


class ThinkingBlock(Struct, tag="thinking"):
    """This block is earlier reasoning. Its signature is not read."""

    thinking: str


class ToolUseBlock(Struct, tag="tool_use"):
    """This block is an earlier tool call."""

    name: str
    input: RawObject
    id: str | None = None


class ToolResultBlock(Struct, tag="tool_result"):
    """This block holds the result of a call."""

    tool_use_id: str
    content: Blocks | None = None


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """This block, in a tool's result, loads a deferred tool."""

    tool_name: str


class ToolReference(Struct, tag="tool_reference"):
    """This names one of the request's tools."""

    name: str


class InlineTool(Struct, tag="tool_definition"):
    """This defines a tool in place."""

    definition: RawObject


class ToolAdditionBlock(Struct, tag="tool_addition"):
    """This block, in a system message, offers one more tool from there on."""

    tool: ToolReference | InlineTool


class ToolRemovalBlock(Struct, tag="tool_removal"):
    """This block, in a system message, withdraws a tool from there on."""

    tool: ToolReference


Content = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock
UserBlock = Content | ToolResultBlock
ResultBlock = Content | ToolReferenceBlock
AssistantBlock = TextBlock | ThinkingBlock | ToolUseBlock
SystemBlock = TextBlock | ToolAdditionBlock | ToolRemovalBlock


# The request


class ToolDefinition(Struct):
    """This is a tool that the client runs."""

    name: NonEmpty
    input_schema: RawObject
    description: str | None = None
    input_examples: list[RawObject] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct, frozen=True):
    """This says whether the answer may, must or must not call a tool. The type `tool` needs a name."""

    type: Literal["auto", "any", "tool", "none"]
    name: NonEmpty | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, frozen=True):
    """This turns thinking on or off."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None


class OutputFormat(Struct):
    """This asks for JSON that satisfies a schema."""

    type: Literal["json_schema"]
    schema: RawObject


class OutputConfig(Struct, frozen=True):
    """This sets the effort of thinking and the format of the answer."""

    effort: Effort | None = None
    format: OutputFormat | None = None


class Message(Struct):
    """This is a member of `messages`. Only a system message's `output_config` and `clear_at` are obeyed."""

    role: Literal["user", "assistant", "system"]
    content: Blocks
    output_config: OutputConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


class ConversationFields(Struct):
    """These are the fields of a Messages request that make up its conversation."""

    messages: list[Message]
    system: str | list[TextBlock] = ""
    tools: list[RawObject] = []
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: Thinking = Thinking("adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # This is the earlier name of `output_config.format`.
