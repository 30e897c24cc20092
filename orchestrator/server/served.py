"""This module loads what the HTTP routes need to know about the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kimi_launch.orchestrator.chat.dialect import Dialect
from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest
from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.images.reader import ImageReader, load_image_reader
from kimi_launch.orchestrator.chat.k3.dialect import K3Dialect
from kimi_launch.orchestrator.chat.kimi_linear.dialect import load_kimi_linear_dialect
from kimi_launch.orchestrator.chat.markup import Piece
from kimi_launch.orchestrator.chat.prompt import MAX_COUNTED_TOKENS, Prompt
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary, read_vocabulary
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from kimi_launch.workers.spec.config_file import read_json_object
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import K3, K31, KIMI_LINEAR
from kimi_launch.workers.spec.settings import EngineSettings

# A checkpoint in a folder does not say where it came from, so each answers to its family's hub id.
HUB_IDS = {
    K3: "moonshotai/Kimi-K3",
    K31: "moonshotai/Kimi-K3.1-Pro",
    KIMI_LINEAR: "moonshotai/Kimi-Linear-48B-A3B-Instruct",
}


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """The served model is the server's view of a checkpoint: its tokenizer, chat dialect, image reader and limits."""

    name: str
    aliases: frozenset[str]  # Requests may use these names too, or any name if "*" is among them.
    tokenizer: Tokenizer | None  # Without tokenizer files it is None, and `vocabulary` is empty.
    vocabulary: Vocabulary
    vocab_size: int  # This is the model's, which may be above or below the tokenizer's.
    end_ids: frozenset[int]
    max_seq_len: int
    max_prompt_tokens: int
    max_sequences: int  # It counts those that run and those that wait.
    allow_priority: bool  # A request may go ahead of those with the default priority.
    tokens_per_block: int | None  # It is None if no prefix is reused, so that prompts need no hashes.
    dialect: Dialect | None
    images: ImageReader | None

    def answers_to(self, name: str) -> bool:
        return name == self.name or not self.aliases.isdisjoint((name, "*"))

    def prompt(self, param: str, limit: int | None = None) -> Prompt:
        """Returns an empty prompt, whose refusals blame the request's field `param`."""
        return Prompt(self.vocabulary, self.tokenizer, self.images, self.max_seq_len if limit is None else limit, param)

    def block_hashes(self, prompt: Prompt, salt: str | None) -> bytes:
        size = self.tokens_per_block
        return hash_prompt(prompt.token_ids, size, salt, prompt.images) if size else b""

    def count_tokens(self, pieces: Iterable[Piece], param: str) -> int:
        """Keeps no ids and decodes no images, so it can count a prompt that is too long to be served."""
        try:
            self.prompt(param, limit=0).add(pieces)
        except ContextOverflow as overflow:
            if overflow.tokens > MAX_COUNTED_TOKENS:
                raise ContextOverflow(param, overflow.tokens, self.max_seq_len) from None
            return overflow.tokens
        return 0

    def require_dialect(self) -> Dialect:
        if self.dialect is None:
            reason = "this model's folder has neither K3's tokenizer nor a tokenizer with a chat template"
            raise InvalidRequest("messages", f"{reason}; use /v1/completions")
        return self.dialect


def load_served_model(
    folder: Path,
    settings: EngineSettings,
    name: str,
    *,
    aliases: Iterable[str] = (),
    image_hosts: Sequence[str] = (),
    instances: int = 1,
    max_queued: int = 0,
    allow_priority: bool = False,
) -> ServedModel:
    vocabulary = read_vocabulary(folder)
    end_ids = _configured_end_ids(folder)
    if "[EOS]" in vocabulary.special_ids:
        end_ids.append(vocabulary.special_ids["[EOS]"])
    ends = frozenset(token for token in end_ids if token < settings.model.vocab_size)
    tokenizer, dialect = None, None
    if vocabulary.ordinary:
        tokenizer = Tokenizer(vocabulary)
        dialect = _dialect(
            folder, settings, vocabulary, Grammars(vocabulary, tokenizer, settings.model.vocab_size, ends)
        )
    return ServedModel(
        name=name,
        aliases=frozenset([*aliases, HUB_IDS[settings.model.architecture]]),
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        vocab_size=settings.model.vocab_size,
        end_ids=ends,
        max_seq_len=settings.max_seq_len,
        max_prompt_tokens=settings.max_prompt_tokens,
        max_sequences=instances * settings.parallel_config.dp_size * settings.max_batch_size + max_queued,
        allow_priority=allow_priority,
        tokens_per_block=settings.tokens_per_block if settings.enable_block_reuse else None,
        dialect=dialect,
        images=load_image_reader(folder, settings, image_hosts),
    )


def _dialect(folder: Path, settings: EngineSettings, vocabulary: Vocabulary, grammars: Grammars) -> Dialect | None:
    """K3's markup is not in any template, so one that lies in a K3 checkpoint is not read."""
    is_k31 = settings.model.architecture == K31
    k3 = K3Dialect(vocabulary, grammars, has_medium_effort=is_k31) if K3Dialect.fits(vocabulary) else None
    if k3 and settings.model.is_k3_family:
        return k3
    return load_kimi_linear_dialect(folder, vocabulary, grammars) or k3


def _configured_end_ids(folder: Path) -> list[int]:
    for path in filter(Path.exists, (folder / "generation_config.json", folder / "config.json")):
        config = read_json_object(path)
        for section in (config, config.get("text_config")):
            if not isinstance(section, dict) or (value := section.get("eos_token_id")) is None:
                continue
            ids = value if isinstance(value, list) else [value]
            if any(type(token) is not int or token < 0 for token in ids):
                raise LaunchError(f"{path}: eos_token_id must be a token id or a list of them")
            return ids
    return []
