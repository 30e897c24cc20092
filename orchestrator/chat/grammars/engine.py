"""This module sets llguidance up for one model. The server checks grammars with it, and each scheduler follows them."""

import json
import re
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kimi_launch.orchestrator.chat.grammars.lark import Rules, UnenforceableError, UnsupportedError
from kimi_launch.orchestrator.chat.grammars.matcher import GrammarMatcher, mask_of
from kimi_launch.orchestrator.chat.grammars.thinking_budget import BudgetMatcher, ThinkingBudget
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.messages import Constraint
from kimi_launch.workers.scheduler.grammar import Matcher

MAX_COMPILE_S = 0.3  # of processor time; a leader spends as long again, between two steps
MAX_SCHEMAS_COMPILE_S = 2.0  # of a thread's processor time, for a request's tools or for its response

_KEPT_GRAMMARS = 32
# The other limits are llguidance's own. Precomputing would walk the vocabulary for each large lexeme, within a step.
_LIMITS = LLParserLimits(max_lexer_states=50_000, precompute_large_lexemes=False, verbose_errors=False)
_PLACE = re.compile(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?")
# These are faults of the schema. A pattern's other faults may only be differences between Rust's regexes and ECMA's.
_INVALID = re.compile(r"^Unsatisfiable|error: (unclosed group|unopened group|invalid .* the start must be <= the end)")
# llguidance names no keyword in these messages.
_KEYWORDS = {
    re.compile(r"^regex parse error|^lookarounds not supported"): "a regex in `pattern` or `patternProperties`",
    re.compile(r"^Unable to determine if regex"): "a string's `pattern`, `format`, `minLength` and `maxLength`",
    re.compile(r"^patternProperty regexes"): "`patternProperties`",
    re.compile(r"^min/maxProperties"): "`minProperties` or `maxProperties`",
}


class CompileBudget:
    """This budget limits the time for many compilations together, since llguidance limits only each one."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SCHEMAS_COMPILE_S

    def check(self) -> None:
        if time.thread_time() > self._deadline:
            raise UnsupportedError(f"the request's schemas take more than {MAX_SCHEMAS_COMPILE_S:g} s to compile")


class Grammars:
    """`Grammars` is the structured-output backend, which compiles grammars and makes their matchers.

    Any thread may use it: llguidance releases the GIL to compile, and what is cached is only ever copied.
    """

    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.end_ids = frozenset(token for token in end_ids if token < vocab_size)
        self.special_ids = {name: token for name, token in vocabulary.special_ids.items() if token < vocab_size}
        self._vocab_size = vocab_size
        text = {token: data for token, data in enumerate(vocabulary.ordinary[:vocab_size]) if token not in end_ids}
        self._text_mask = int.from_bytes(mask_of(text, vocab_size), "little")
        self._texts = vocabulary.ordinary
        self._every_token = ((1 << vocab_size) - 1).to_bytes((vocab_size + 7) // 8, "little")
        self._ends = mask_of(self.end_ids or [vocab_size - 1], vocab_size)
        self._tokens = LLTokenizer(TokenizerWrapper(_TokenTable(text, vocab_size, tokenizer)))
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def matcher(self, constraint: Constraint) -> Matcher:
        free_until, grammar, budget = json.loads(constraint.grammar)
        if budget is None:
            return self._grammar_matcher(grammar, free_until, constraint.prefix)
        matcher = self._grammar_matcher(grammar, free_until, constraint.prefix) if grammar else None
        return BudgetMatcher(ThinkingBudget(*budget), matcher, texts=self._texts, every_token=self._every_token)

    def constraint(
        self,
        rules: Rules,
        start: str,
        *,
        free_until: Sequence[int] = (),
        prefix: Sequence[int] = (),
        budget: ThinkingBudget | None = None,
    ) -> Constraint:
        """With `free_until`, any ordinary tokens come first, and `start` begins with one of those ids."""
        self.check(rules, start)
        return Constraint(json.dumps([list(free_until), rules.grammar(start), budget]), list(prefix))

    def budget_constraint(self, budget: ThinkingBudget) -> Constraint:
        """Returns the constraint for an answer that is free but for its thinking budget. Nothing is compiled."""
        return Constraint(json.dumps([[], None, budget]))

    def check(self, rules: Rules, start: str) -> None:
        """Raises `UnsupportedError`."""
        began = time.thread_time()
        if error := self._compile(rules.grammar(start)).get_error():
            raise _unsupported(error)
        if time.thread_time() - began > MAX_COMPILE_S:
            raise UnsupportedError(f"its grammar takes more than {MAX_COMPILE_S:g} s to compile")

    def can_begin(self, rules: Rules, start: str, prefix: list[int]) -> bool:
        return all(token < self._vocab_size for token in prefix) and (
            self._compile(rules.grammar(start)).consume_tokens(prefix)
        )

    def _grammar_matcher(self, grammar: str, free_until: list[int], prefix: list[int]) -> GrammarMatcher:
        parser = self._compiled(grammar).deep_copy()
        parser.consume_tokens(prefix)
        free = None
        if free_until:
            free = (self._text_mask | sum(1 << token for token in set(free_until))).to_bytes(len(self._ends), "little")
        return GrammarMatcher(parser, free=free, exits=frozenset(free_until), ends=self._ends)

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)


def check_schema(schema: dict[str, Any]) -> None:
    """Raises `UnsupportedError`. It needs no vocabulary, which makes it quicker than `Grammars.check`."""
    rules = Rules("part")
    if error := LLMatcher.validate_grammar(rules.grammar(rules.json(schema)), limits=_LIMITS):
        raise _unsupported(error)


def _unsupported(error: str) -> UnsupportedError:
    # The numbered lines that follow quote the grammar, which the caller has never seen.
    reason = re.split(r"\n +\d+ \| ", error[:10_000])[0].removesuffix("<non-verbose/>")
    reason = _PLACE.sub("", " ".join(reason.split()))
    if _INVALID.search(reason):
        return UnsupportedError(reason[:300])
    keywords = next((f"{named}: " for message, named in _KEYWORDS.items() if message.search(reason)), "")
    return UnenforceableError(keywords + reason[:300])


class _TokenTable:
    """This table gives llguidance the model's ids, where a leading 0xFF marks a token that matches no text.

    Its end token is one past the model's last id: grammars write their own, so that an answer cannot end early.
    """

    bos_token_id = None

    def __init__(self, text: dict[int, bytes], vocab_size: int, tokenizer: Tokenizer) -> None:
        self.eos_token_id = vocab_size
        self.tokens = [
            text[token] if token in text and b"\xff" not in text[token] else b"\xff<%d>" % token
            for token in range(vocab_size + 1)
        ]
        self._tokenizer = tokenizer

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode(data.decode(errors="ignore"))
