"""This module reads the Messages API's content blocks as a message's text and pictures."""

from collections.abc import Iterator
from typing import Any

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.server.anthropic import protocol
from kimi_launch.orchestrator.server.validation import typed

_NO_PDF = "this model cannot read a PDF; send its text, or its pages as images"


def typed_blocks(content: protocol.Blocks, kind: Any, path: str) -> Iterator[tuple[Any, str]]:
    """Yields each block that is not skipped, converted to `kind`, with its path. A string is one text block."""
    if isinstance(content, str):
        yield protocol.TextBlock(content), path
        return
    for index, block in enumerate(content):
        if block.get("type") not in protocol.SKIPPED_BLOCKS:
            yield typed(block, kind, f"{path}[{index}]"), f"{path}[{index}]"


def parts(block: protocol.Content, path: str, *, in_result: bool = False) -> list[str | Picture]:
    """A PDF in a tool's result becomes a notice to the model, since a refusal would come back on every later turn."""
    match block:
        case protocol.TextBlock():
            return [block.text]
        case protocol.ImageBlock(source=protocol.UrlSource() as source):
            return [Picture(source.url, f"{path}.source.url")]
        case protocol.ImageBlock(source=protocol.Base64Source() as source):
            return [Picture(f"data:{source.media_type};base64,{source.data}", f"{path}.source.data")]
        case protocol.SearchResultBlock():
            return _lines(block.title, block.source, *(passage.text for passage in block.content))
        case protocol.DocumentBlock(source=protocol.TextSource(text) | protocol.ContentSource(str(text))):
            return _lines(block.title, block.context, text)
        case protocol.DocumentBlock(source=protocol.ContentSource(list(blocks))):
            inner = (parts(each, f"{path}.source.content[{index}]") for index, each in enumerate(blocks))
            return _lines(block.title, block.context) + [part for some in inner for part in some]
    if in_result:
        return [f"[{_NO_PDF}]"]
    raise InvalidRequest(f"{path}.source", _NO_PDF)


def _lines(*texts: str | None) -> list[str | Picture]:
    return [f"{text}\n" for text in texts if text]
