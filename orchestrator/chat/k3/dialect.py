"""This module joins K3's prompt, grammar and parser into a `Dialect`."""

from collections.abc import Iterable

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.orchestrator.chat.k3.parser import K3Parser
from kimi_launch.orchestrator.chat.k3.prompt import answer_opening, prompt_pieces
from kimi_launch.orchestrator.chat.markup import Control, Piece
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Constraint


class K3Dialect:
    """This is Kimi K3's chat format, which is written in code because no template describes it."""

    def __init__(self, vocabulary: Vocabulary, grammars: Grammars) -> None:
        self._vocabulary = vocabulary
        self._grammars = grammars

    @staticmethod
    def fits(vocabulary: Vocabulary) -> bool:
        return all(control.value in vocabulary.special_ids for control in Control)

    def render(self, conversation: Conversation) -> Iterable[Piece]:
        return prompt_pieces(conversation)

    def uncounted(self, conversation: Conversation) -> list[Piece]:
        return [] if conversation.partial else answer_opening(conversation)

    def constraint(self, conversation: Conversation) -> Constraint | None:
        return k3_constraint(conversation, self._grammars)

    def parser(self, conversation: Conversation) -> K3Parser:
        return K3Parser(self._vocabulary, conversation.opened)
