"""This module packs and hashes prompts. An agent's prompt extends its last one, so only what is new is done again."""

from dataclasses import dataclass, field

import numpy as np

from kimi_launch.workers.kv_cache.hashing import DIGEST_BYTES, BlockHasher
from kimi_launch.workers.messages import TokenIds


@dataclass(slots=True)
class _Prompt:
    tokens: list[int] = field(default_factory=list)
    ids: TokenIds = field(default_factory=TokenIds)
    hashes: bytes = b""


class Prompts:
    """This remembers each session's last prompt. Without a block size it makes no hashes."""

    def __init__(self, block_size: int | None) -> None:
        self._block_size = block_size
        self._last: dict[str, _Prompt] = {}

    def pack(self, tokens: list[int], session: str | None) -> tuple[TokenIds, bytes]:
        """Returns the prompt's ids, and what `hash_prompt` gives for them."""
        prompt = self._last.get(session or "") or _Prompt()
        prompt.tokens += tokens[len(prompt.tokens) :]
        if prompt.tokens != tokens:
            prompt = _Prompt(tokens.copy())
        prompt.ids.fromlist(tokens[len(prompt.ids) :])
        ids = TokenIds(prompt.ids)
        if size := self._block_size:
            hasher = BlockHasher(size, known=prompt.hashes)
            first = len(prompt.hashes) // DIGEST_BYTES
            prompt.hashes += b"".join(hasher.digests(np.asarray(ids), len(ids) // size, first))
        if session:
            self._last[session] = prompt
        return ids, prompt.hashes
