"""This module builds a conversation's messages and tools, for protocols in which the set of tools changes part-way.

A change is written where it happens, as K3's dynamic tools, so that the prompt before it stays in the prefix cache.
"""

from typing import Any

from kimi_launch.orchestrator.chat.conversation import Json, Message, Tool
from kimi_launch.orchestrator.chat.errors import InvalidRequest

_WITHDRAWN = "The tool `{}` is no longer available. Do not call it."


def function_tool(
    name: str, parameters: Json | None, param: str, schema_field: str = "parameters", **details: Any
) -> Tool:
    """Declares a tool as a chat completion would, so that it has the same ids in every protocol."""
    fields = {"name": name, "parameters": parameters, **details}
    function = {key: value for key, value in fields.items() if value is not None}
    declaration = {"type": "function", "function": function}
    return Tool(name, parameters, bool(details.get("strict")), declaration, param, schema_field)


class History:
    """A history takes a request's tools first, and then its messages and changes of tools in order."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []  # These are declared at the top of the prompt.
        self._messages: list[Message] = []
        self._known: dict[str, Tool] = {}
        self._offered: dict[str, Tool] = {}
        self._undeclared: dict[str, Tool] = {}

    @property
    def offered_tools(self) -> list[Tool]:
        return list(self._offered.values())

    def declare(self, tool: Tool, *, deferred: bool = False) -> None:
        """A deferred tool stays out of the prompt until it is loaded."""
        if self._known.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"{tool.param}.name", f"{tool.name!r:.300} is declared more than once")
        if not deferred:
            self.tools.append(tool)
            self._offered[tool.name] = tool

    def load(self, name: str) -> None:
        """Ignores an unknown name, since a history outlives the MCP servers that it mentions."""
        if name in self._known:
            self.define(self._known[name])

    def define(self, tool: Tool) -> None:
        """Adds a tool or replaces the one of its name. Defining a tool again as it stands changes nothing."""
        offered = self._offered.get(tool.name)
        if offered is None or offered.declaration != tool.declaration:
            self._known[tool.name] = self._offered[tool.name] = self._undeclared[tool.name] = tool

    def withdraw(self, name: str, param: str) -> None:
        if self._offered.pop(name, None):
            self.add(Message(role="system", content=[_WITHDRAWN.format(name)], param=param))

    def require_tool(self, name: str, param: str) -> Tool:
        """Returns the tool that the answer must call, and loads it if it was deferred."""
        self.load(name)
        if name not in self._offered:
            raise InvalidRequest(param, f"no tool is named {name!r:.300}; tools that the server would run are skipped")
        return self._offered[name]

    def add(self, message: Message) -> None:
        if message.role != "tool":  # A declaration must not part the results of one turn's calls.
            self.declare_loaded()
        self._messages.append(message)

    def declare_loaded(self) -> None:
        """Writes the tools that were loaded or defined since the last declaration into the messages."""
        if self._undeclared:
            self._messages.append(Message(role="system", tools=list(self._undeclared.values())))
            self._undeclared = {}

    def messages(self) -> list[Message]:
        self.declare_loaded()
        return self._messages
