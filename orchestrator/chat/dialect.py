"""How one family of checkpoints writes conversations."""

from typing import Protocol

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.events import OutputParser
from kimi_launch.orchestrator.chat.markup import Piece
from kimi_launch.workers.messages import Constraint


class Dialect(Protocol):
    """Its methods may block and may raise `InvalidRequest`. They are called from several threads."""

    def render(self, conversation: Conversation) -> list[Piece]:
        """The prompt, up to the point at which the model takes over."""

    def uncounted(self, conversation: Conversation) -> list[Piece]:
        """The prompt's last pieces that `usage.prompt_tokens` leaves out."""

    def constraint(self, conversation: Conversation) -> Constraint | None:
        """None if the answer is free."""

    def parser(self, conversation: Conversation) -> OutputParser: ...
