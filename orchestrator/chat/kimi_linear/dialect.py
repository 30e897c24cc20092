"""This module renders a conversation for a Kimi-Linear checkpoint, through the chat template that it ships."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kimi_launch.orchestrator.chat.conversation import Conversation, Message
from kimi_launch.orchestrator.chat.dialect import Dialect
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.events import OutputParser
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.kimi_linear.grammar import kimi_linear_constraint
from kimi_launch.orchestrator.chat.kimi_linear.parser import KimiLinearParser
from kimi_launch.orchestrator.chat.kimi_linear.template import ChatTemplate, new_secret, read_template
from kimi_launch.orchestrator.chat.markup import Picture, Piece
from kimi_launch.orchestrator.chat.tool_results import pair_results
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Constraint
from kimi_launch.workers.spec.errors import LaunchError


class KimiLinearDialect:
    """This is Kimi-Linear's chat format, which has tool calls but neither reasoning nor images."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, grammars: Grammars) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._grammars = grammars

    def render(self, conversation: Conversation) -> list[Piece]:
        messages, partial = list(_history(conversation.messages)), conversation.partial
        if partial is None:
            return [*self._render(conversation, messages, add_generation_prompt=conversation.awaits_answer)]
        # The template would close the partial message, so the prompt is cut where its content stands.
        start, placeholder = _text(partial), new_secret()
        messages.append(_fields(partial) | {"content": placeholder})
        pieces = self._render(conversation, messages, add_generation_prompt=False)
        for place, piece in enumerate(pieces):
            if isinstance(piece, str) and placeholder in piece:
                last = piece.partition(placeholder)[0] + start
                return [*pieces[:place], *([last] if last else [])]
        raise InvalidRequest(f"{partial.param}.partial", "the model's chat template leaves this message's content out")

    def uncounted(self, conversation: Conversation) -> list[Piece]:
        return []

    def constraint(self, conversation: Conversation) -> Constraint | None:
        return kimi_linear_constraint(conversation, self._grammars)

    def parser(self, conversation: Conversation) -> OutputParser:
        return KimiLinearParser(self._vocabulary, calls=conversation.tool_choice != "none")

    def _render(
        self, conversation: Conversation, messages: list[dict[str, Any]], *, add_generation_prompt: bool
    ) -> list[str | int]:
        tools = [_sorted(tool.declaration) for tool in conversation.all_tools]
        variables = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        return self._template.render(variables, conversation.template_arguments)


def load_kimi_linear_dialect(folder: Path, vocabulary: Vocabulary, grammars: Grammars) -> Dialect | None:
    """Returns None if the checkpoint ships no chat template."""
    if (template := read_template(folder, vocabulary)) is None:
        return None
    dialect = KimiLinearDialect(template, vocabulary, grammars)
    turns = [Message(role=role, content=["Hello"]) for role in ("user", "assistant", "user")]
    with suppress(InvalidRequest):  # a template is free to refuse this conversation
        for piece in dialect.render(Conversation(messages=turns)):
            if isinstance(piece, str) and (marker := template.markers.search(piece)):
                raise LaunchError(
                    f"the chat template in {folder} puts {marker[0]} together from parts, so it cannot be told "
                    "from a caller's text; write each marker whole in the template"
                )
    return dialect


def _history(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """The model knows calls as `functions.NAME:INDEX`, numbered through the whole conversation."""
    ids: list[str] = []
    pairs = pair_results(messages)
    for index, message in enumerate(messages):
        if message.tools:  # dynamic tools are declared with the others
            continue
        fields = _fields(message)
        for call in message.tool_calls:
            ids.append(f"functions.{call.name}:{len(ids)}")
            function = {"name": call.name, "arguments": call.arguments}
            fields.setdefault("tool_calls", []).append({"id": ids[-1], "type": "function", "function": function})
        if message.role == "tool":
            fields["tool_call_id"] = ids[pairs[index]] if index in pairs else message.tool_call_id
        yield fields


def _fields(message: Message) -> dict[str, Any]:
    optional = {"name": message.name, "reasoning_content": message.reasoning}
    return {"role": message.role, "content": _text(message)} | {key: text for key, text in optional.items() if text}


def _text(message: Message) -> str:
    for part in message.content:
        if isinstance(part, Picture):
            raise InvalidRequest(part.param, "this model takes no images")
    return "".join(map(str, message.content))


def _sorted(value: Any) -> Any:
    """The checkpoint's tokenizer code sorts the tools' keys at every depth before the template sees them."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(member) for member in value] if isinstance(value, list) else value
