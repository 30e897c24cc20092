"""These functions walk and copy an operator's tensors, which may lie inside tuples and dataclasses."""

import copy
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor in `value`, with a name such as `records.steps`."""
    if isinstance(value, Tensor):
        yield name, value
    for key, part in _parts(value).items():
        yield from named_tensors(part, f"{name}.{key}" if name else str(key))


def shapes_text(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        for name, tensor in named_tensors(arguments)
    )


def twin_of(value: Any, storages: dict[int, torch.UntypedStorage] | None = None) -> Any:
    """Returns a copy with the same strides, offsets and aliasing, which a kernel has to get right too."""
    storages = {} if storages is None else storages
    if isinstance(value, Tensor):
        storage = value.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        return value.new_empty(0).set_(
            storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride()
        )
    if next(named_tensors(value), None) is None:
        return value
    parts = {key: twin_of(part, storages) for key, part in _parts(value).items()}
    if isinstance(value, dict):
        return parts
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    twin = copy.copy(value)
    for key, part in parts.items():
        object.__setattr__(twin, key, part)  # it may be frozen
    return twin


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return {}
