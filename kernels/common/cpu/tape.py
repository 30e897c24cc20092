"""A tape is a CPU's counterpart of a CUDA graph: it records a step's work on fixed buffers, and replays it.

Consecutive launches of compiled kernels become one native call. Torch's operations between them are called again, and
so is each `on_host` function, whose work depends on more than shapes.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Work = Callable[[], Any]

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty.memory_format, _aten.new_empty.default)

_recording: ContextVar["_Recorder | None"] = ContextVar("recording", default=None)
recording = _recording.get


class Pool:
    """Tapes share a pool's blocks of memory, so a tape's result holds only until the next tape runs."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}  # by address; their sizes are powers of two
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)  # by size, for the tape that is being recorded

    def start_tape(self) -> None:
        self._free = defaultdict(list)
        for block in self._blocks.values():
            self._free[len(block)].append(block)

    def empty_like(self, like: Tensor) -> Tensor:
        """The block is lent again within the tape once the tensor and its views are gone."""
        if not like.numel():
            return like
        free = self._free[size := 1 << (like.nbytes - 1).bit_length()]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8).numpy()
        self._blocks[block.ctypes.data], loan = block, block[: like.nbytes]
        weakref.finalize(loan, free.append, block)
        return torch.from_numpy(loan).view(like.dtype).view(like.shape)

    def holds(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._blocks


class Tape:
    """A tape records its work in the first call, and replays it in the others."""

    def __init__(self, pool: Pool, work: Work) -> None:
        self._pool, self._work = pool, work
        self._recorder: _Recorder | None = None
        self._result: Any = None

    def __call__(self) -> Any:
        if self._recorder is None:
            recorder = _Recorder(self._pool)
            with _recording_on(recorder), recorder:
                self._result = self._work()
            recorder.end_launches()
            self._recorder = recorder
            if recorder.host_read:
                logger.warning("a step runs eagerly, since %s reads a tensor's values on the host", recorder.host_read)
        elif self._recorder.host_read:
            return self._work()
        else:
            for step in self._recorder.steps:
                step()
        return self._result


class _Recorder(TorchDispatchMode):
    """The recorder notes work as it runs. That work may read tensors' values only in kernels and `on_host`."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        pool.start_tape()
        self.steps: list[Work] = []
        self.host_read: str | None = None  # an operation after which a replay might have to go another way
        self._pool = pool
        self._launches: list[bytes] = []
        self._join: Callable[[Sequence[bytes]], Work] | None = None
        self._held: list[Tensor] = []  # a launch has only their addresses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would else import its compiler, which takes seconds."""
        return False

    def add_launch(self, launch: bytes, tensors: list[Tensor], join: Callable[[Sequence[bytes]], Work]) -> None:
        """`join` makes the replay of consecutive launches."""
        self._launches.append(launch)
        self._held += [tensor for tensor in tensors if not self._pool.holds(tensor)]
        self._join = join

    def add_call(self, call: Work, inputs: Any, *, has_effects: bool = True) -> Any:
        """Makes the call now. Each replay makes it too, and copies its new tensors into those that this returns."""
        given = {_address(each) for each in tree_leaves(inputs) if isinstance(each, Tensor)}
        results, structure = tree_flatten(call())
        made = {
            place: self._pool.empty_like(each).copy_(each)
            for place, each in enumerate(results)
            if isinstance(each, Tensor) and _address(each) not in given
        }
        if made or has_effects:  # or else it has only made a view
            self.end_launches()
            self.steps.append(partial(_call_into, call, made) if made else call)
        return tree_unflatten([made.get(place, each) for place, each in enumerate(results)], structure)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        if func in _ALLOCATIONS:
            return self._pool.empty_like(call())
        if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
            self.host_read = str(func)
        return self.add_call(call, (args, kwargs), has_effects=func._schema.is_mutable)

    def end_launches(self) -> None:
        if self._launches and self._join:
            self.steps.append(self._join(self._launches))
            self._launches = []


def on_host(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Calls a function that may read its tensors' values, or talk to peers. A tape records the call, not its work."""
    if (recorder := recording()) is None:
        return function(*args, **kwargs)
    with _recording_on(None), _disable_current_modes():
        result: Result = recorder.add_call(partial(function, *args, **kwargs), (args, kwargs))
    return result


@contextmanager
def _recording_on(recorder: _Recorder | None) -> Iterator[None]:
    token = _recording.set(recorder)
    try:
        yield
    finally:
        _recording.reset(token)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _call_into(call: Work, targets: dict[int, Tensor]) -> None:
    result = call()
    results = [result] if isinstance(result, Tensor) else tree_leaves(result)
    for place, target in targets.items():
        target.copy_(results[place])
