"""This module checks a checkpoint's files, from their safetensors headers and the few bytes of their cache scales."""

import json
import math
import os
import re
import struct
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kimi_launch.workers.spec.config_file import read_json_object
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.weights.drafter import drafter_weights, unread_embedding
from kimi_launch.workers.spec.weights.inventory import (
    ROW_SCALE_NAMES,
    UNUSED_SCALE_NAMES,
    checkpoint_weights,
    text_weights,
)
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor

INDEX_FILE = "model.safetensors.index.json"
LONE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_INDEX_BYTES = 2**29  # K3's takes about 60 MB
FLOAT_DTYPES = {"BF16": 2, "F16": 2, "F32": 4}  # with their bytes
_BYTE_DTYPES = {"uint8": {"U8": 1}, "float8_e4m3fn": {"F8_E4M3": 1}}
SCALE_DTYPES = FLOAT_DTYPES | {"F64": 8}
SCALE_RANGE = (2.0**-126, 2.0**127)  # FP32, in which it is held, rounds none of these to 0 or infinity
FAULTS_SHOWN = 5

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
# Allowed in every layer, since quantisers need not tell KDA, which caches no rows, from MLA.
_SCALE_ENDINGS = tuple(f".self_attn.{name}" for name in (*ROW_SCALE_NAMES, *UNUSED_SCALE_NAMES))
# These are for kernels that quantise their activations, which ours do not.
_INPUT_SCALE_ENDINGS = (".input_scale", ".input_global_scale")


class NoWeights(LaunchError):
    """A folder has a config, but no weights to load."""


class Entry(NamedTuple):
    """An entry of a safetensors header says where one tensor lies, and what it holds."""

    path: Path
    offset: int  # bytes from the start of the file
    size: int  # bytes
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def shard_paths(folder: Path, layers: int) -> list[Path]:
    """Returns all shards except those that hold only layers past the first `layers`."""
    if (folder / INDEX_FILE).exists():
        files = read_json_object(folder / INDEX_FILE, MAX_INDEX_BYTES).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise LaunchError(f"{folder / INDEX_FILE} has no valid weight_map; download it again")
        needed = set()
        for name, file in files.items():
            if file not in needed and _within(name, layers):
                needed.add(file)
        return [folder / file for file in sorted(needed)]
    if (folder / LONE_FILE).exists():
        return [folder / LONE_FILE]
    raise NoWeights(
        f"{folder} has neither {INDEX_FILE} nor {LONE_FILE}; "
        "download the weights, or try random ones with --set load_format=dummy"
    )


def _within(name: str, layers: int) -> bool:
    """Returns False for a tensor of a layer past the first `layers`."""
    return not (match := _LAYER.search(name)) or int(match[1]) < layers


@contextmanager
def _open_shard(path: Path) -> Iterator[BinaryIO]:
    """Opens a shard for a few small reads, without read-ahead. An error in any of them names the shard."""
    try:
        with path.open("rb") as file:
            if sys.platform == "linux":
                with suppress(OSError):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            yield file
    except FileNotFoundError:
        raise LaunchError(f"shard {path} is missing") from None
    except OSError as error:
        raise LaunchError(f"shard {path} cannot be read: {error.strerror}") from None


def read_header(path: Path, only: Container[str] | None = None) -> dict[str, Entry]:
    """Returns the entries of all of the shard's tensors, or of those that `only` names."""
    with _open_shard(path) as file:
        file_size = os.fstat(file.fileno()).st_size
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        header = file.read(length) if length <= MAX_HEADER_BYTES else None
    if header is None:
        kind = "a Git LFS pointer" if prefix == b"version " else "not a safetensors file"
        raise LaunchError(f"shard {path} is {kind}")
    if len(prefix) < 8 or len(header) < length:
        raise LaunchError(f"shard {path} is cut off inside its header, at {file_size:,} bytes")
    try:
        described = (item for item in json.loads(header).items() if only is None or item[0] in only)
        entries = {name: _entry(path, 8 + length, fields) for name, fields in described if name != "__metadata__"}
    except (ValueError, OverflowError, KeyError, TypeError, AttributeError, RecursionError):
        raise LaunchError(f"shard {path} has a damaged header") from None
    needed = max((entry.offset + entry.size for entry in entries.values()), default=0)
    if file_size < needed:
        raise LaunchError(f"shard {path} is cut off: it has {file_size:,} of {needed:,} bytes")
    return entries


def _entry(path: Path, data_start: int, fields: Mapping[str, Any]) -> Entry:
    start, end = map(int, fields["data_offsets"])
    if not 0 <= start <= end:
        raise ValueError("offsets out of order")
    return Entry(path, data_start + start, end - start, str(fields["dtype"]), tuple(map(int, fields["shape"])))


def read_headers(folder: Path, layers: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    faults = []
    for path in shard_paths(folder, layers):
        try:
            entries |= read_header(path)
        except LaunchError as error:
            faults.append(str(error))
    _refuse(faults, "download the checkpoint again")
    return entries


def verify_checkpoint(folder: Path, config: ModelConfig) -> None:
    """Refuses a checkpoint from which the model cannot be loaded, and names what is wrong with it."""
    entries = read_headers(folder, len(config.layer_types))
    verify_tensors(entries, config, str(folder))
    for name in _stored_scales(entries, config):
        read_scale(name, entries[name])


def verify_tensors(entries: Mapping[str, Entry], config: ModelConfig, where: str) -> None:
    wanted = dict(tensor for weight in checkpoint_weights(config) for tensor in weight.stored_tensors())
    faults = [fault for name, stored in wanted.items() if (fault := tensor_fault(name, stored, entries.get(name)))]
    faults += [fault for name in _stored_scales(entries, config) if (fault := _scale_fault(name, entries[name]))]
    # A tensor that nothing reads means a part of the model that the config leaves out, and so wrong answers.
    unread = (name for name in entries if name not in wanted and name.startswith(f"{config.tensor_prefix}model."))
    unread = (name for name in unread if not name.endswith(_SCALE_ENDINGS + _INPUT_SCALE_ENDINGS))
    faults += [f"tensor {name} has no place in the model" for name in unread if _within(name, len(config.layer_types))]
    _refuse(faults, f"the weights in {where} do not match its config.json; take both from one revision")


def verify_drafter_tensors(entries: Mapping[str, Entry], config: DrafterConfig, where: str) -> None:
    wanted = dict(tensor for weight in drafter_weights(config) for tensor in weight.stored_tensors())
    if (embedding := unread_embedding(config)).name in entries:
        wanted[embedding.name] = embedding
    faults = [fault for name, stored in wanted.items() if (fault := tensor_fault(name, stored, entries.get(name)))]
    faults += [f"tensor {name} has no place in the drafter" for name in entries if name not in wanted]
    _refuse(faults, f"the drafter's weights in {where} do not match its config.json; take both from one revision")


def tensor_fault(name: str, stored: CheckpointTensor, entry: Entry | None) -> str | None:
    if entry is None:
        return f"tensor {name} is missing"
    where = f"tensor {name} in {entry.path.name}"
    dtypes = _BYTE_DTYPES.get(stored.dtype, FLOAT_DTYPES)
    if stored.encoding == "mxfp8 exponents":
        dtypes = dtypes | {"F8_E8M0": 1}
    if entry.dtype not in dtypes:
        return f"{where} is {entry.dtype}, not {' or '.join(dtypes)}"
    if stored.published_shape is None or len(stored.shape) > 1:
        fits = entry.shape in (stored.shape, stored.stored_shape)
    elif stored.published_shape:
        fits = math.prod(entry.shape) == max(entry.shape, default=1) >= stored.shape[0]
    else:
        fits = math.prod(entry.shape) == 1
    if not fits:
        return f"{where} has shape {list(entry.shape)}, not {list(stored.shape)}"
    if entry.size != math.prod(entry.shape) * dtypes[entry.dtype]:
        return f"{where} takes {entry.size:,} bytes, which does not match its shape"
    return None


def _stored_scales(entries: Mapping[str, Entry], config: ModelConfig) -> Iterator[str]:
    return filter(None, (scale.name_in(entries) for weight in text_weights(config) for scale in weight.scales))


def _scale_fault(name: str, entry: Entry) -> str | None:
    where = f"tensor {name} in {entry.path.name}"
    if entry.dtype not in SCALE_DTYPES:
        return f"{where} is {entry.dtype}, not {' or '.join(SCALE_DTYPES)}"
    if entry.shape not in ((), (1,)):
        return f"{where} has shape {list(entry.shape)}, not [] or [1]"
    if entry.size != SCALE_DTYPES[entry.dtype]:
        return f"{where} takes {entry.size:,} bytes, which does not match its shape"
    return None


def read_scale(name: str, entry: Entry) -> float:
    way_out = "correct it, or remove it for a scale of 1"
    if fault := _scale_fault(name, entry):
        raise LaunchError(f"{fault}; {way_out}")
    with _open_shard(entry.path) as file:
        file.seek(entry.offset)
        raw = file.read(entry.size)
    if len(raw) < entry.size:
        raise LaunchError(f"shard {entry.path} is cut off inside tensor {name}; fetch it again")
    if entry.dtype == "BF16":
        raw = bytes(2) + raw  # the upper half of an FP32
    value: float = struct.unpack({2: "<e", 4: "<f", 8: "<d"}[len(raw)], raw)[0]
    if not SCALE_RANGE[0] <= value <= SCALE_RANGE[1]:
        raise LaunchError(
            f"tensor {name} in {entry.path.name} is {value:g}, "
            f"and a scale must be positive and finite in FP32; {way_out}"
        )
    return value


def _refuse(faults: list[str], way_out: str) -> None:
    if faults:
        more = [f"and {len(faults) - FAULTS_SHOWN:,} more"] if len(faults) > FAULTS_SHOWN else []
        raise LaunchError("\n  ".join([*faults[:FAULTS_SHOWN], *more, way_out]))
