"""What the HTTP routes know about the model."""

from dataclasses import dataclass
from pathlib import Path

from kimi_launch.orchestrator.chat.tokenizer import Tokenizer
from kimi_launch.orchestrator.chat.vocabulary import Vocabulary, read_vocabulary
from kimi_launch.workers.spec.config_file import read_json_object
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer | None  # None: the folder has no tokenizer files, and `vocabulary` is empty
    vocabulary: Vocabulary
    vocab_size: int  # the model's, which may be above or below the tokenizer's
    end_ids: frozenset[int]
    max_seq_len: int
    max_prompt_tokens: int


def load_served_model(folder: Path, settings: EngineSettings, name: str) -> ServedModel:
    vocabulary = read_vocabulary(folder)
    end_ids = _configured_end_ids(folder)
    if "[EOS]" in vocabulary.special_ids:
        end_ids.append(vocabulary.special_ids["[EOS]"])
    return ServedModel(
        name=name,
        tokenizer=Tokenizer(vocabulary) if vocabulary.ordinary else None,
        vocabulary=vocabulary,
        vocab_size=settings.model.vocab,
        end_ids=frozenset(token for token in end_ids if token < settings.model.vocab),
        max_seq_len=settings.max_seq_len,
        max_prompt_tokens=settings.max_prompt_tokens,
    )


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
