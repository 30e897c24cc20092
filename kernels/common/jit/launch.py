"""A kernel is launched as so many tasks, like a GPU's grid. Torch's own OpenMP threads take them in turn."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu import tape
from kimi_launch.kernels.common.jit import record
from kimi_launch.kernels.common.jit.code_cache import entry_address
from kimi_launch.kernels.common.jit.language import Pointer, run_launch

_WORDS_IN_LINE = 8
_SHARES_A_THREAD = 2

# Threads of our own would spin against torch's. Intel's and LLVM's OpenMP have this entry point of GCC's too.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes, _parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None


class Kernel:
    """A kernel is a function of a task's number and of tensors and numbers. It is compiled once for each set of dtypes.

    A tensor's last axis must be contiguous. No task may read what another task of its launch writes.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._variants: dict[tuple[Any, ...], tuple[int, struct.Struct]] = {}

    def __call__(self, tasks: int, *arguments: Tensor | float) -> None:
        if not tasks:
            return
        entry, launch = self.describe(tasks, arguments)
        if recorder := tape.recording():
            recorder.add_launch(launch, [each for each in arguments if isinstance(each, Tensor)], Program)
        _start(entry, launch, tasks)

    def describe(self, tasks: int, arguments: Sequence[Tensor | float]) -> tuple[int, bytes]:
        """Returns the address of the code, and the launch's record."""
        kinds: list[Any] = []
        words: list[float] = []
        for each in arguments:
            if isinstance(each, (int, float)):
                kinds.append(type(each))
                words.append(each)
            else:
                strides = each.stride()
                if strides[-1] != 1 and each.shape[-1] > 1 and each.numel():
                    raise ValueError(f"{self._function.__name__} needs a contiguous last axis, not strides {strides}")
                kinds.append(each.dtype)
                words += each.data_ptr(), strides[0]
        entry, layout = self._variants.get(tuple(kinds)) or self._load(tuple(kinds))
        return entry, layout.pack(entry, tasks, _SHARES_A_THREAD * torch.get_num_threads(), 0, 0, *words)

    def _load(self, kinds: tuple[Any, ...]) -> tuple[int, struct.Struct]:
        names = [{bool: "int", int: "int", float: "float"}.get(each) or str(each).split(".")[1] for each in kinds]
        layout = "q" * record.HEADER_WORDS + "".join({"int": "q", "float": "d"}.get(name, "qq") for name in names)
        self._variants[kinds] = entry_address(self._function, names), struct.Struct(layout)
        return self._variants[kinds]


def _start(entry: int, launch: bytes, tasks: int) -> None:
    """A team of another size would make OpenMP end or start threads, so it has one or all."""
    words = ctypes.create_string_buffer(launch)
    _parallel(entry, words, 1 if tasks == 1 else torch.get_num_threads(), 0)


def optional(tensor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns the tensor, or else one whose pointer is null, so that both cases share their code."""
    return _null(dtype) if tensor is None else tensor


@cache
def _null(dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


@Kernel
def _replay(task: int, addresses: Pointer, count: int) -> None:
    for index in range(count):
        run_launch(addresses[index])


def try_compiler() -> None:
    """Loads the smallest kernel, which raises if it is not in the cache and Numba cannot compile it."""
    _replay.describe(0, (_null(torch.int64), 0))


class Program:
    """A program runs recorded launches again, one after another, with no Python between them."""

    def __init__(self, launches: Sequence[bytes]) -> None:
        lengths = [-(-len(launch) // (8 * _WORDS_IN_LINE)) * _WORDS_IN_LINE for launch in launches]
        starts = np.cumsum([0, *lengths[:-1]])
        self._words = torch.zeros(sum(lengths), dtype=torch.int64).numpy()  # torch aligns it to a cache line
        for start, launch in zip(starts, launches, strict=True):
            self._words[start : start + len(launch) // 8] = np.frombuffer(launch, np.int64)
        self._counters = np.concatenate([starts + record.CLAIMED, starts + record.ENDED])
        self._addresses = torch.from_numpy(self._words.ctypes.data + 8 * starts)
        self._tasks = min(int(self._words[starts + record.TASKS].max()), torch.get_num_threads())
        self._launch = _replay.describe(self._tasks, (self._addresses, len(launches)))

    def __call__(self) -> None:
        self._words[self._counters] = 0
        _start(*self._launch, self._tasks)
