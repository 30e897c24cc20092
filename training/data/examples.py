"""The server's own renderer turns dialogues into token ids, of which batches are made."""

import random
import re

from kimi_launch.orchestrator.chat.k3.prompt import render_prompt, render_turn
from kimi_launch.orchestrator.chat.markup import Control, Piece, open_tag
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from training.batch import CHUNK, Batch, Example
from training.data.conversations import Dialogue, generate
from training.data.pieces import PieceEncoder

BATCH_TOKENS = 2048
_LONGEST_DRILL = 64
_NOTE_OPENINGS = ("# Tools\n", "`thinking_effort`")
_NOTE_GIST = re.compile(r'","name":"\w+|`thinking_effort=\w+`')


def render(dialogue: Dialogue) -> tuple[list[Piece], list[Piece]]:
    """Returns the prompt, and what the model should generate after it."""
    conversation = read_conversation(dialogue.request)
    answer = read_conversation({"messages": [dialogue.answer]}).messages[0]
    return render_prompt(conversation), render_turn(answer, conversation.effort is not None)


def _abridge(piece: Piece) -> Piece:
    """The notes on tools and effort are long, and only a few words of them matter."""
    is_note = isinstance(piece, str) and piece.startswith(_NOTE_OPENINGS)
    return "".join(_NOTE_GIST.findall(str(piece))) if is_note else piece


class Encoder(PieceEncoder):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.end_of_message = vocabulary.special_ids[Control.END_OF_MESSAGE.value]
        self._separator = vocabulary.special_ids[Control.SEP.value]
        self._assistant_tag = self.encode(open_tag("message", role="assistant"))

    def example(self, dialogue: Dialogue, *, abridged: bool = False) -> Example:
        """Every assistant turn is trained, from the end of its generation prompt."""
        prompt, answer = render(dialogue)
        tokens = self.encode(map(_abridge, prompt) if abridged else prompt) + self.encode(answer)
        trained = [False] * len(tokens)
        tag = self._assistant_tag
        bodies = [
            at + len(tag) for at, token in enumerate(tokens) if token == tag[0] and tokens[at : at + len(tag)] == tag
        ]
        for turn, body in enumerate(bodies):
            if turn not in dialogue.scripted:
                start, end = tokens.index(self._separator, body) + 1, tokens.index(self.end_of_message, body) + 1
                trained[start:end] = [True] * (end - start)
        return Example(tokens, trained)

    def batch(self, rng: random.Random, drill_share: float, abridged_share: float) -> Batch:
        """Returns exactly BATCH_TOKENS: dialogues, then drills in at least `drill_share` of them."""
        examples: list[Example] = []
        room, misfits = BATCH_TOKENS, 0
        while misfits < 3:
            example = self.example(generate(rng), abridged=rng.random() < abridged_share)
            if room - example.padded_length < drill_share * BATCH_TOKENS:
                misfits += 1
            else:
                examples.append(example)
                room -= example.padded_length
        while room:
            examples.append(self._drill(rng, min(room, _LONGEST_DRILL)))
            room -= examples[-1].padded_length
        return Batch.of(examples)

    def _drill(self, rng: random.Random, length: int) -> Example:
        """A drill repeats random tokens. Copying appears much sooner from these than from dialogues."""
        period = rng.randint(CHUNK // 4, length // 2)
        # A small alphabet repeats tokens within the text, so that one token of context is not enough.
        alphabet = rng.choices(range(len(self.vocabulary.ordinary)), k=period * rng.choice((1, 2, 8)))
        text = rng.choices(alphabet, k=period)
        return Example([text[at % period] for at in range(length + 1)], [at > period for at in range(length + 1)])
