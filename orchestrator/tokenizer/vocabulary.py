"""This module reads what each token id stands for from a checkpoint's tokenizer files."""

import base64
from collections.abc import Sequence
from pathlib import Path

from kimi_launch.workers.spec.config_file import read_json_object
from kimi_launch.workers.spec.errors import LaunchError

RANKS_FILE = "tiktoken.model"
NAMES_FILE = "tokenizer_config.json"
SPECIAL_TOKENS = 256  # their ids follow the ordinary ones


class Vocabulary:
    """A vocabulary lists the ordinary tokens, then the special ones. A model's ids beyond those have no text."""

    def __init__(self, ordinary: Sequence[bytes] = (), special: Sequence[str] = ()) -> None:
        self.ordinary = ordinary
        self.special_ids = {name: token for token, name in enumerate(special, len(ordinary))}
        self._spelled = [*ordinary, *(name.encode() for name in special)]
        self._labels: dict[int, str] = {}  # A scored prompt asks for millions.

    def bytes_of(self, token: int, *, skip_special: bool = False) -> bytes:
        table = self.ordinary if skip_special else self._spelled
        return table[token] if token < len(table) else b""

    def label(self, token: int) -> str:
        """Returns a readable name that no other id has: the token's text, unless that is partial or ambiguous."""
        return self._labels.get(token) or self._labels.setdefault(token, self._make_label(token))

    def _make_label(self, token: int) -> str:
        if token >= len(self._spelled):
            return f"token_id:{token}"
        data = self._spelled[token]
        text = data.decode(errors="ignore")
        ambiguous = text in self.special_ids or text.startswith(("bytes:", "token_id:"))
        if token < len(self.ordinary) and (ambiguous or text.encode() != data):
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return text


def read_vocabulary(folder: Path) -> Vocabulary:
    """Returns an empty vocabulary if the folder has no tokenizer."""
    ranks, names = folder / RANKS_FILE, folder / NAMES_FILE
    if not any(path.exists() or path.is_symlink() for path in (ranks, names)):
        return Vocabulary()
    ordinary = _read_ordinary(ranks)
    return Vocabulary(ordinary, _read_special(names, first=len(ordinary)))


def _damaged(path: Path, reason: str) -> LaunchError:
    return LaunchError(f"{path} is damaged: {reason}; download it again")


def _read_ordinary(path: Path) -> list[bytes]:
    # tiktoken's own reader keeps a copy under /tmp, keyed by path, that outlives a change to the file.
    try:
        lines = path.read_bytes().rstrip().splitlines()
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}; is this a whole checkpoint?") from None
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(lines, 1):
        try:
            encoded, rank = line.split()
            ranks[base64.b64decode(encoded, validate=True)] = int(rank)
        except ValueError:
            raise _damaged(path, f"line {number} is not a token in base64 and its rank") from None
    if sorted(ranks.values()) != list(range(len(lines))):
        raise _damaged(path, f"its {len(lines)} lines are not distinct tokens ranked from 0 without a gap")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise _damaged(path, "some single bytes have no token")
    return sorted(ranks, key=ranks.__getitem__)


def _read_special(path: Path, first: int) -> list[str]:
    names = {str(token): f"<|reserved_token_{token}|>" for token in range(first, first + SPECIAL_TOKENS)}
    added = read_json_object(path).get("added_tokens_decoder", {})
    if not isinstance(added, dict):
        raise _damaged(path, "added_tokens_decoder is not an object")
    for token, entry in added.items():
        name = entry.get("content") if isinstance(entry, dict) else None
        if not (isinstance(name, str) and name and name.isprintable()):
            raise _damaged(path, f"token {token} of added_tokens_decoder has no name")
        if token not in names:
            raise LaunchError(
                f"{path} names token {token}, but {RANKS_FILE} has {first} lines, which puts the special "
                f"ids at {first} to {first + SPECIAL_TOKENS - 1}; one is cut off or from another checkpoint"
            )
        names[token] = name
    if len(set(names.values())) < len(names):
        raise _damaged(path, "two tokens of added_tokens_decoder share a name")
    return list(names.values())
