"""A fingerprint tells whether a checkpoint's file is still the one that it was, without reading terabytes."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

WHOLE_SHARDS_BYTES = 2**28  # is shared out between a checkpoint's shards; one within its share is read whole
_SAMPLES, _SAMPLE_BYTES = 8, 2**14
_READERS = 16


class Fingerprint(NamedTuple):
    """This is what is known of a file's content. It survives a move, and a copy that keeps times."""

    size: int
    digest: bytes  # of the whole file, or else of samples from its first byte to its last
    modified_ns: int | None  # None if the digest covers the whole file


Fingerprints = dict[Path, Fingerprint | str]  # A text says why the file cannot be read.


def take_fingerprints(paths: Sequence[Path]) -> Fingerprints:
    share = WHOLE_SHARDS_BYTES // max(sum(path.suffix != ".json" for path in paths), 1)
    with ThreadPoolExecutor(_READERS) as pool:
        return dict(zip(paths, pool.map(lambda path: _fingerprint(path, share), paths), strict=True))


def _fingerprint(path: Path, whole_up_to: int) -> Fingerprint | str:
    try:
        with path.open("rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            if path.suffix == ".json" or stat.st_size <= max(whole_up_to, _SAMPLE_BYTES):
                return Fingerprint(stat.st_size, hashlib.file_digest(file, "sha256").digest(), None)
            offsets = (sample * (stat.st_size - _SAMPLE_BYTES) // (_SAMPLES - 1) for sample in range(_SAMPLES))
            samples = b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
            return Fingerprint(stat.st_size, hashlib.sha256(samples).digest(), stat.st_mtime_ns)
    except OSError as error:
        return error.strerror or str(error)
