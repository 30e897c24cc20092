"""This module parses YAML into plain values, within limits, and remembers each key's line.

Scalars stay text, and the schema converts each to its key's type. So a quoted number is a number, and
YAML 1.1's guesses (12:00:00 as 43200, 010 as 8, `off` as false) never touch a value that is meant as text.
"""

import codecs
from dataclasses import dataclass, field
from typing import Any

import yaml

from kimi_launch.orchestrator.recipe.errors import RecipeError

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000  # with aliases expanded
MAX_DEPTH = 16

KeyPath = tuple[str, ...]

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass
class Document:
    """A document is a parsed YAML value, with the line on which each key was written."""

    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    repeats: list[KeyPath] | None = None  # keys written twice, of which the last counts; None if they are refused


class _Refused(yaml.MarkedYAMLError):
    def __init__(self, problem: str, mark: yaml.Mark) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _ValueCounter:
    def __init__(self) -> None:
        self.values = 0

    def count(self, depth: int, mark: yaml.Mark) -> None:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _Refused(f"more than {MAX_VALUES:,} values, counting what aliases expand to", mark)
        if depth > MAX_DEPTH:
            raise _Refused(f"nested more than {MAX_DEPTH} deep, counting what aliases expand to", mark)


class _BoundedLoader(yaml.SafeLoader):
    """This loader stops at the limits while reading, before a huge or deep document costs any time."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._counter = _ValueCounter()
        self._depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._counter.count(self._depth, self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def decode(data: bytes, name: str) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else Windows' Western encoding."""
    if len(data) > MAX_BYTES:
        raise RecipeError(f"{name} is larger than the limit of 1 MB; is it a recipe?")
    marks = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
    marks |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encodings = [encoding for mark, encoding in marks.items() if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8-sig", "cp1252"]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise RecipeError(f"{name} is not text; save the recipe as UTF-8")


def parse(text: str, name: str, *, allow_repeats: bool = False) -> Document:
    document = Document(repeats=[] if allow_repeats else None)
    try:
        # Text pasted from a web page is often indented with no-break spaces.
        nodes = yaml.compose_all(text.replace("\u00a0", " "), _BoundedLoader)
        roots = [root for root in nodes if root.tag != _NULL]  # a stray --- starts an empty document
        if len(roots) > 1:
            raise _Refused("a second document; a file holds one recipe", roots[1].start_mark)
        if roots:
            document.value = _plain(roots[0], (), document, _ValueCounter())
    except yaml.MarkedYAMLError as error:
        raise RecipeError(f"{name}, {_describe(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RecipeError(f"{name}, line {line}: control character {error.character:#04x}; remove it") from None
    except (ValueError, OverflowError):
        raise RecipeError(f"{name} has an escape that is no character; write the character itself") from None
    return document


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    if mark is None:
        return str(error)
    if text[mark.index : mark.index + 1] == "\t":
        return f"line {mark.line + 1}: a tab, which YAML does not allow here; use spaces"
    started = error.context_mark
    context = f" ({error.context} on line {started.line + 1})" if started and error.context else ""
    return f"line {mark.line + 1}: {error.problem}{context}"


def _plain(node: yaml.Node, path: KeyPath, document: Document, counter: _ValueCounter, depth: int = 0) -> Any:
    counter.count(depth, node.start_mark)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, document, counter, depth + 1) for item in node.value]
    merged: dict[str, Any] = {}
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, child in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Refused("a key must be a plain name", key.start_mark)
        if key.value in lines and document.repeats is not None:
            document.repeats.append((*path, key.value))
        elif key.value in lines:
            dotted = ".".join((*path, key.value))
            raise _Refused(f"{dotted} is repeated from line {lines[key.value]}; keep one", key.start_mark)
        lines[key.value] = key.start_mark.line + 1
        if key.tag != _MERGE:
            values[key.value] = _plain(child, (*path, key.value), document, counter, depth + 1)
            continue
        for source in child.value if isinstance(child, yaml.SequenceNode) else [child]:
            if not isinstance(source, yaml.MappingNode):
                raise _Refused("<< takes a section or a list of sections", key.start_mark)
            merged = _plain(source, path, document, counter, depth + 1) | merged
    document.lines |= {(*path, name): line for name, line in lines.items()}
    return merged | values
