"""This module defines what the server needs from a model's chat format."""

from collections.abc import Iterable
from typing import Protocol

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.events import OutputParser
from kimi_launch.orchestrator.chat.markup import Piece
from kimi_launch.workers.messages import Constraint


class Dialect(Protocol):
    """A dialect is one family's chat format: what vLLM calls its chat template, reasoning parser and tool parser.

    Its methods may block and may raise `InvalidRequest`. They are called from several threads.
    """

    def render(self, conversation: Conversation) -> Iterable[Piece]:
        """Returns the prompt, up to the point at which the model takes over. It can be read only once."""

    def uncounted(self, conversation: Conversation) -> list[Piece]:
        """Returns the prompt's last pieces, which `usage.prompt_tokens` leaves out."""

    def constraint(self, conversation: Conversation) -> Constraint | None:
        """Returns the grammar that the answer must follow, or None if the answer is free."""

    def parser(self, conversation: Conversation) -> OutputParser: ...
