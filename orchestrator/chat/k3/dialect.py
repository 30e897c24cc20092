"""This module joins K3's prompt, grammar and parser into a `Dialect`."""

from collections.abc import Iterable
from dataclasses import replace

from kimi_launch.orchestrator.chat.conversation import Conversation
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.orchestrator.chat.k3.parser import K3Parser
from kimi_launch.orchestrator.chat.k3.prompt import answer_opening, prompt_pieces
from kimi_launch.orchestrator.chat.markup import Control, Piece
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Constraint


class K3Dialect:
    """This is the chat format of Kimi K3 and K3.1, which is written in code because no template describes it."""

    def __init__(self, vocabulary: Vocabulary, grammars: Grammars, *, has_medium_effort: bool) -> None:
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._has_medium_effort = has_medium_effort  # K3.1 has; K3's own encoder refuses it.

    @staticmethod
    def fits(vocabulary: Vocabulary) -> bool:
        return all(control.value in vocabulary.special_ids for control in Control)

    def render(self, conversation: Conversation) -> Iterable[Piece]:
        if conversation.effort == "medium" and not self._has_medium_effort:
            conversation = replace(conversation, effort="high")
        return prompt_pieces(conversation)

    def uncounted(self, conversation: Conversation) -> list[Piece]:
        return [] if conversation.partial else answer_opening(conversation)

    def constraint(self, conversation: Conversation) -> Constraint | None:
        return k3_constraint(conversation, self._grammars)

    def parser(self, conversation: Conversation) -> K3Parser:
        return K3Parser(self._vocabulary, conversation.opened)
