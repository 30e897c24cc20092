"""This module works out what a request requires of its answer, whatever markup the model writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kimi_launch.orchestrator.chat.conversation import Conversation, Json, Tool
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.grammars.engine import CompileBudget, Grammars
from kimi_launch.orchestrator.chat.grammars.lark import Rules, UnenforceableError, UnsupportedError
from kimi_launch.orchestrator.chat.grammars.schema import Node, Schema
from kimi_launch.orchestrator.chat.grammars.skipping import compile_skipping

MAX_TOOLS = 512
MAX_PREFIX_CHARS = 65_536

_CLOSED: Json = {"properties": {}, "additionalProperties": False}
# Though these are skipped, they may call for parameters that `properties` does not list.
_MORE_PARAMETERS = {
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
}


ArgumentWriter = Callable[[Rules, Schema, CompileBudget], str]


@contextmanager
def blaming(param: str, *, strict: bool = False) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        hint = (
            "; without `strict`, only that keyword is skipped"
            if strict and isinstance(error, UnenforceableError)
            else ""
        )
        raise InvalidRequest(param, f"the output cannot be held to this: {error}{hint}") from None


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
        strict = self._conversation.strict_schema
        with blaming(self._conversation.schema_param, strict=strict):
            schema = Schema({"type": "object"} if given is None else given, strict=strict)
            body = rules.json(compile_skipping(schema, self._checked_json, CompileBudget()))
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
                    bodies[tool.name] = self._bound(tool, rules, f"tool{number}", write, budget)
                except InvalidRequest:
                    if tool.strict:
                        raise
        return list(bodies.items())

    def _checked_json(self, schema: Schema) -> Node:
        rules, standalone = Rules("response"), schema.standalone(schema.root)
        self._grammars.check(rules, rules.json(standalone))
        return standalone

    def _bound(self, tool: Tool, rules: Rules, prefix: str, write: ArgumentWriter, budget: CompileBudget) -> str:
        def checked(schema: Schema) -> tuple[Rules, str]:
            own = Rules(prefix)
            body = write(own, schema, budget)
            self._grammars.check(own, body)
            return own, body

        with blaming(f"{tool.param}.{tool.schema_field}", strict=tool.strict):
            budget.check()
            own, body = compile_skipping(_parameters(tool), checked, budget)
            rules.include(own)
        return body


def _parameters(tool: Tool) -> Schema:
    """A tool that lists its parameters takes no others unless it says so: a function would fail on them."""
    given = _CLOSED if tool.parameters is None else tool.parameters
    schema = Schema(given, strict=tool.strict)
    root = schema.root
    if not _MORE_PARAMETERS.isdisjoint(given) or given.get("unevaluatedProperties", False) is not False:
        return schema
    if isinstance(root, dict) and "properties" in root and root.keys() <= {"type", "properties", "required"}:
        root["properties"] |= {key: True for key in root.get("required", []) if key not in root["properties"]}
        root["additionalProperties"] = False
    return schema
