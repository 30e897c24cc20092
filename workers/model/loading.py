"""Fill a rank's weights from safetensors shards, one slice at a time.

The safetensors library maps a whole shard, and every page that is read then counts against the process
until the shard is closed. Here nothing outlives the tensor that it was read for.
"""

import math
from collections.abc import Callable
from functools import partial
from io import BufferedReader
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kimi_launch.workers.model.quantising import fill_in_fp8
from kimi_launch.workers.model.weights import Share, Weights
from kimi_launch.workers.parallel.mesh import Mesh
from kimi_launch.workers.spec.checkpoint import Entry, read_header, read_scale, shard_paths, tensor_fault
from kimi_launch.workers.spec.errors import LaunchError

Progress = Callable[[int], None]  # told each further number of bytes that are in place

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "U8": torch.uint8}


def load_checkpoint(weights: Weights, folder: Path, layers: int, progress: Progress, mesh: Mesh | None = None) -> None:
    wanted = {share.name: share for share in weights.shares()}
    scale_names = {name for scale, _ in weights.scales() for name in (scale.name, *scale.other_names)}
    stored_scales: dict[str, Entry] = {}
    for path in shard_paths(folder, layers):
        header = read_header(path)
        stored_scales |= {name: header[name] for name in scale_names & header.keys()}
        entries = sorted((entry, name) for name, entry in header.items() if name in wanted)
        with path.open("rb") as file:
            for entry, name in entries:  # in the file's order
                share = wanted.pop(name)
                if fault := tensor_fault(name, share.stored, entry):
                    raise LaunchError(f"{fault}; do all nodes see the same checkpoint?")
                if share.row_scales is None:
                    share.fill(_read_share(file, entry, share))
                else:
                    fill_in_fp8(share, share.row_scales, partial(_read_rows, file, entry, share))
                progress(share.nbytes)
    if wanted:
        raise LaunchError(f"tensor {next(iter(wanted))} is missing; do all nodes see the same checkpoint?")
    for scale, target in weights.scales():
        spelling = scale.name_in(stored_scales)
        target.fill_(read_scale(spelling, stored_scales[spelling]) if spelling else 1.0)
        progress(target.nbytes)


def _read_rows(file: BufferedReader, entry: Entry, share: Share, rows: slice) -> Tensor:
    return _read_share(file, entry, share._replace(bounds=(rows, slice(0, share.stored.shape[1]))))


def _read_share(file: BufferedReader, entry: Entry, share: Share) -> Tensor:
    dtype, whole = _DTYPES[entry.dtype], share.stored.shape
    values = torch.empty([bound.stop - bound.start for bound in share.bounds], dtype=dtype)
    if not values.numel():
        return values
    raw = values.view(torch.uint8).numpy()
    if values.shape[1:] == whole[1:]:  # whole rows lie in one run
        file.seek(entry.offset + share.bounds[0].start * math.prod(whole[1:]) * dtype.itemsize)
        if file.readinto(raw.data) != values.nbytes:
            raise LaunchError(f"shard {entry.path} was cut off while {share.name} was being read")
    else:  # a short run in each row: a mapping touches only their pages, without a call for each
        rows = np.memmap(file, np.uint8, "r", entry.offset, (whole[0], whole[1] * dtype.itemsize))
        columns = share.bounds[1]
        raw[:] = rows[:, columns.start * dtype.itemsize : columns.stop * dtype.itemsize]
    return values
