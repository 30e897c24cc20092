"""Tokenizers to constrain, and a model that picks any token that it is allowed."""

import random
from collections import defaultdict

import numpy as np

from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.k3.parser import K3Parser
from kimi_launch.orchestrator.chat.markup import Control
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary, read_vocabulary
from tests.support.golden import MODELS

MINI = read_vocabulary(MODELS["mini-k3"])
# With their prefixes, so that BPE reaches them. Some straddle the parts of a tag or of JSON.
_WORDS = ["think", "response", "message", "tools", "call", "argument", " key", " type", " tool", " index", '="']
_WORDS += ["string", "number", '{"', '":', '",', '"}', '1"', '" type="', "true", "null", "<|close|>", "é", "世界", "  "]
_MERGES = dict.fromkeys(data[:end] for data in map(str.encode, _WORDS) for end in range(2, len(data) + 1))
MERGED = Vocabulary([*MINI.ordinary, *_MERGES], list(MINI.special_ids))


class Model:
    def __init__(self, vocabulary, vocab_size=None, ends=("<|end_of_msg|>", "[EOS]")):
        self.vocabulary, self.tokenizer = vocabulary, Tokenizer(vocabulary)
        self.vocab_size = vocab_size or len(vocabulary.ordinary) + len(vocabulary.special_ids)
        self.end_ids = frozenset(vocabulary.special_ids[name] for name in ends)
        self.grammars = Grammars(vocabulary, self.tokenizer, self.vocab_size, self.end_ids)
        # Whatever can end something is likelier, or a walk would seldom finish.
        self._weights = np.array([_weight(vocabulary, token) for token in range(self.vocab_size)])

    def encode(self, pieces):
        special = self.vocabulary.special_ids
        encoded = (
            [special[piece.value]] if isinstance(piece, Control) else self.tokenizer.encode(piece) for piece in pieces
        )
        return [token for tokens in encoded for token in tokens]

    def allowed(self, matcher):
        mask = matcher.allowed()
        assert len(mask) == (self.vocab_size + 7) // 8
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()

    def walk(self, constraint, seed, guide=()):
        """Where the last tokens occur in `guide`, it tends to follow: chance alone seldom spells a required key."""
        follows = defaultdict(set)
        for end in range(3, len(guide)):
            follows[tuple(guide[end - 3 : end])].add(guide[end])
        matcher, generator, tokens = self.grammars.matcher(constraint), random.Random(seed), []
        while not tokens or tokens[-1] not in self.end_ids:
            allowed = self.allowed(matcher)
            if generator.random() < 0.8:
                allowed = sorted(follows[tuple(tokens[-3:])].intersection(allowed)) or allowed
            tokens += generator.choices(allowed, self._weights[allowed])
            assert matcher.accept(tokens[-1]), matcher.failure()
            assert len(tokens) < 50_000
        return tokens

    def accepts(self, constraint, tokens):
        matcher = self.grammars.matcher(constraint)
        for token in tokens:
            offered = token in self.allowed(matcher)
            assert matcher.accept(token) == offered
            if not offered:
                return False
        return True

    def parse(self, tokens, opened):
        """The content, and each call's name and arguments."""
        parser = K3Parser(self.vocabulary, opened)
        content, calls = "", []
        for kind, text in [event for token in tokens for event in parser.add(token)] + parser.flush():
            if kind == "content":
                content += text
            elif kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
        return content, calls


def _weight(vocabulary, token):
    if token >= len(vocabulary.ordinary):
        return 60.0 if vocabulary.label(token) == Control.CLOSE.value else 25.0
    data = vocabulary.ordinary[token]
    return 25.0 if data[:1] in b'"]}@' else 0.2 if data.isspace() else 1.0


def conversation(**request):
    return read_conversation({"messages": [{"role": "user", "content": "Hi"}]} | request)


def partial(**message):
    return [{"role": "user", "content": "Hi"}, {"role": "assistant", "partial": True, **message}]


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def members(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}
