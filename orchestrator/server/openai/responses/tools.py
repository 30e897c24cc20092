"""This module shows the Responses API's kinds of tool to the model as plain functions, and remembers which is which."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from kimi_launch.orchestrator.chat.conversation import Tool
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import limit_depth
from kimi_launch.orchestrator.server.openai.responses import protocol
from kimi_launch.orchestrator.server.pipeline.history import function_tool
from kimi_launch.orchestrator.server.pipeline.types import RawObject
from kimi_launch.orchestrator.server.validation import typed

TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # This is the one argument of the function that stands for a custom tool.

_CUSTOM_PARAMETERS = {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string"}}, "required": [CUSTOM_INPUT]}


class Callee(NamedTuple):
    """A callee is a tool as the client knows it."""

    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """A toolbox converts a request's tools, and maps the names that the model calls back to them."""

    def __init__(self) -> None:
        self._callees: dict[str, Callee] = {}

    def callee(self, name: str) -> Callee:
        """A name that the model made up is called as a function, so that the client can tell it so."""
        return self._callees.get(name) or Callee("function_call", name)

    def convert(self, definitions: list[RawObject], path: str) -> Iterator[tuple[Tool, bool]]:
        """Yields each tool that the client runs, and whether its loading is deferred. Hosted tools are skipped."""
        for index, definition in enumerate(definitions):
            place = f"{path}[{index}]"
            limit_depth(definition, place)
            if isinstance(kind := definition.get("type"), str) and kind not in protocol.CLIENT_TOOL_TYPES:
                continue
            match tool := typed(definition, protocol.ClientTool, place):
                case protocol.NamespaceTool():
                    for number, member in enumerate(tool.tools):
                        lead = None if number else tool.description  # It is said once, and not for every member.
                        converted = self._function(member, f"{place}.tools[{number}]", tool.name, lead)
                        yield converted, bool(member.defer_loading)
                case protocol.FunctionTool() | protocol.CustomTool():
                    yield self._function(tool, place), bool(tool.defer_loading)
                case protocol.ToolSearchTool(execution="client"):
                    name = self._register(Callee("tool_search_call", TOOL_SEARCH), place)
                    yield function_tool(name, tool.parameters, place, description=tool.description), False

    def _function(
        self,
        tool: protocol.FunctionTool | protocol.CustomTool,
        path: str,
        namespace: str | None = None,
        lead: str | None = None,
    ) -> Tool:
        description = _paragraphs(lead, tool.description) if lead else tool.description
        if isinstance(tool, protocol.FunctionTool):
            name = self._register(Callee("function_call", tool.name, namespace), path)
            return function_tool(name, tool.parameters, path, description=description, strict=tool.strict)
        if tool.format and tool.format.type == "grammar":
            rule = f"`{CUSTOM_INPUT}` must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
            description = _paragraphs(description, rule)
        name = self._register(Callee("custom_tool_call", tool.name, namespace), path)
        return function_tool(name, _CUSTOM_PARAMETERS, path, description=description)

    def _register(self, callee: Callee, path: str) -> str:
        name = function_name(callee.name, callee.namespace)
        if self._callees.setdefault(name, callee) != callee:
            raise InvalidRequest(f"{path}.name", f"the model would know two tools as {name!r:.300}; rename one")
        return name


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
