"""This module works out what a request requires of its answer, whatever markup the model writes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kimi_launch.orchestrator.chat.conversation import Conversation, Tool
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.grammars.lark import Rules, UnsupportedError
from kimi_launch.orchestrator.chat.grammars.schema import Schema

MAX_TOOLS = 512
MAX_PREFIX_CHARS = 65_536
MAX_TOOLS_COMPILE_S = 2.0  # of a thread's processor time, for the tools of one request

_CLOSED = {"properties": {}, "additionalProperties": False}


class CompileBudget:
    """This budget limits the time for all of a request's tools, since llguidance limits only each compilation."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_TOOLS_COMPILE_S

    def check(self) -> None:
        if time.thread_time() > self._deadline:
            raise UnsupportedError(f"the tools' schemas take more than {MAX_TOOLS_COMPILE_S:g} s to compile")


ArgumentWriter = Callable[[Rules, Schema, CompileBudget], str]


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise InvalidRequest(param, f"the output cannot be held to this: {error}") from None


class AnswerRequirements:
    """These are the requirements that `tools`, `tool_choice` and `response_format` place on an answer."""

    def __init__(self, conversation: Conversation, grammars: Grammars) -> None:
        self._conversation = conversation
        self._grammars = grammars
        choice = conversation.tool_choice
        if isinstance(choice, Tool):
            self.tools = [choice]
        else:
            self.tools = [] if choice == "none" else conversation.all_tools
        self.must_call = choice not in ("auto", "none")
        self.one_call = isinstance(choice, Tool) or not conversation.parallel_calls
        self.json = conversation.response_format != "text"

    @property
    def on_calls(self) -> bool:
        """Says whether tool calls need a grammar."""
        return bool(self.tools) and (self.must_call or self.one_call or any(tool.strict for tool in self.tools))

    @property
    def param(self) -> str:
        """Names the field to blame for what is wrong with the whole grammar."""
        if self.tools and (self.on_calls or not self.json):
            return "tool_choice" if self.must_call and len(self.tools) == 1 else "tools"
        return "response_format"

    def json_body(self, rules: Rules) -> tuple[str, list[int]]:
        """Returns the rule for the response, and the ids of as much of it as a partial message has."""
        given, partial = self._conversation.response_schema, self._conversation.partial
        with blaming("response_format.json_schema.schema"):
            schema = Schema({"type": "object"} if given is None else given)
            body = rules.json(schema.standalone(schema.root))
            self._grammars.check(rules, body)
        if partial is None or not any(partial.content):
            return body, []
        texts, param = [part for part in partial.content if isinstance(part, str)], f"{partial.param}.content"
        if sum(map(len, texts)) > MAX_PREFIX_CHARS:
            raise InvalidRequest(param, f"with a JSON format, at most {MAX_PREFIX_CHARS:,} characters can be continued")
        prefix = [token for text in texts for token in self._grammars.tokenizer.encode(text)]
        if len(texts) < len(partial.content) or not self._grammars.can_begin(rules, body, prefix):
            raise InvalidRequest(param, "this is not the start of any JSON that `response_format` allows")
        return body, prefix

    def arguments(self, rules: Rules, write: ArgumentWriter) -> list[tuple[str, str]]:
        """Returns each tool's name, with the rule for its arguments."""
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest("tools", f"a constrained answer can choose among at most {MAX_TOOLS} tools")
        anything, budget = write(rules, Schema({}), CompileBudget()), CompileBudget()
        bodies: dict[str, str] = {}
        # Strict tools come first, so that it is the others that go without when a limit is reached.
        for number, tool in enumerate(sorted(self.tools, key=lambda tool: not tool.strict)):
            if tool.name in bodies:
                continue
            bodies[tool.name] = anything
            if tool.strict or self.must_call:
                try:
                    bodies[tool.name] = self._bound(tool, rules, Rules(f"tool{number}"), write, budget)
                except InvalidRequest:
                    if tool.strict:
                        raise
        return list(bodies.items())

    def _bound(self, tool: Tool, rules: Rules, own: Rules, write: ArgumentWriter, budget: CompileBudget) -> str:
        with blaming(f"{tool.param}.parameters"):
            budget.check()
            body = write(own, _parameters(tool), budget)
            self._grammars.check(own, body)
            rules.include(own)
        return body


def _parameters(tool: Tool) -> Schema:
    """A tool that lists its parameters takes no others unless it says so: a function would fail on them."""
    schema = Schema(_CLOSED if tool.parameters is None else tool.parameters)
    root = schema.root
    if isinstance(root, dict) and "properties" in root and root.keys() <= {"type", "properties", "required"}:
        root["properties"] |= {key: True for key in root.get("required", []) if key not in root["properties"]}
        root["additionalProperties"] = False
    return schema
