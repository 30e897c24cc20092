"""A group runs collectives over a set of ranks. With one rank they cost nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.workers.distributed.frames import from_frames, to_frames

# Below this many bytes gloo's ring spends its time in round trips, and one exchange is quicker.
SMALL_MESSAGE_BYTES = 64 * 1024

T = TypeVar("T")

# It maps tokens and their routing to the weighted sum over the experts that this rank holds.
RunLocalExperts = Callable[[Tensor, Routing], Tensor]


class SmallAllReduce(Protocol):
    """This is a quicker all-reduce for small messages, like vLLM's custom all-reduce. Torch and FlashInfer have one."""

    @property
    def name(self) -> str: ...

    def staging(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor | None: ...

    def __call__(self, x: Tensor, group: dist.ProcessGroup) -> Tensor: ...


class RoutedDispatch(Protocol):
    """This dispatch takes a token only to the ranks that hold one of its experts. FlashInfer has one.

    `sizes` has every rank's number of tokens, so all ranks get the same answer from `takes`.
    """

    @property
    def name(self) -> str: ...

    def takes(self, sizes: Sequence[int]) -> bool: ...

    def __call__(self, local_experts: RunLocalExperts, x: Tensor, routing: Routing, sizes: Sequence[int]) -> Tensor: ...


class Group:
    """A group wraps one of torch's process groups, like vLLM's `GroupCoordinator`. Without one it is a single rank."""

    def __init__(self, handle: dist.ProcessGroup | None = None, symmetric: SmallAllReduce | None = None) -> None:
        self.handle, self.symmetric = handle, symmetric
        self.routed_dispatch: RoutedDispatch | None = None
        self.size = handle.size() if handle else 1
        self.rank = handle.rank() if handle else 0
        self._library = str(dist.get_backend(handle)) if self.size > 1 else "none"
        # With these the controller tells a rank that is behind from those that wait for it.
        self.entered, self.waiting = 0, False

    @property
    def all_reduce_backend(self) -> str:
        """Names what carries the small all-reduces."""
        return self.symmetric.name if self.symmetric else self._library

    @property
    def dispatch_backend(self) -> str:
        """Names what takes a small step's tokens to the experts."""
        return self.routed_dispatch.name if self.routed_dispatch else self._library

    def staging(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor | None:
        """Returns the buffer into which the next `all_reduce` would copy such a summand, if any.

        A summand that is computed into this needs no copy, and its sum may be left there. The buffer's next use
        overwrites either, unless it is at an `offset` of as many values, or more.
        """
        return self.symmetric.staging(shape, dtype, offset) if self.symmetric else None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum over the ranks, bit for bit the same on each. `x` is contiguous and may be overwritten.

        On `attn_tp_group` this is the tensor-parallel all-reduce, vLLM's `tensor_model_parallel_all_reduce`. Small
        messages go through symmetric memory where the GPUs allow it, and the others through NCCL, or gloo on CPUs.
        """
        if self.size == 1:
            return x
        if self.symmetric and self.symmetric.staging(x.shape, x.dtype) is not None:
            return self._enter(self.symmetric, x)
        if x.device.type == "cpu" and x.nbytes <= SMALL_MESSAGE_BYTES:
            return self.all_gather(x).sum(dim=0)
        self._enter(dist.all_reduce, x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, along a new first axis."""
        if self.size == 1:
            return x[None]
        out = x.new_empty(self.size, *x.shape)
        if x.device.type == "cpu":  # gloo's own all-gather is a ring too
            self._enter(dist.all_to_all_single, out, x.expand_as(out).contiguous())
        else:
            # Torch 2.13 warns of the only name that 2.11 has.
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            self._enter(gather, out.view(-1), x.contiguous().view(-1))
        return out

    def all_gather_rows(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Returns every rank's rows, one after another. `x` is contiguous, and `sizes` has each rank's number."""
        as_bytes = x.view(torch.uint8)  # NCCL lacks some dtypes, such as int16
        if min(sizes) == max(sizes):
            return self.all_gather(as_bytes).flatten(0, 1).view(x.dtype)
        if x.device.type == "cpu":  # gloo's all-gather takes only equal sizes
            return self.all_to_all(x.repeat(self.size, 1), [len(x)] * self.size, sizes)
        out = as_bytes.new_empty(sum(sizes), as_bytes.shape[1])
        self._enter(dist.all_gather, list(out.split(list(sizes))), as_bytes)  # NCCL: a group of broadcasts
        return out.view(x.dtype)

    def reduce_scatter_rows(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Returns this rank's rows of the sum over the ranks. `x` is contiguous, and `sizes` has each rank's number."""
        if self.size == 1:
            return x
        own = sizes[self.rank]
        if x.device.type == "cpu":  # gloo's own is an all-reduce of the whole
            return self.all_to_all(x, sizes, [own] * self.size).view(self.size, own, x.shape[1]).sum(dim=0)
        out = x.new_empty(own, x.shape[1])
        if min(sizes) == max(sizes):
            self._enter(getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor), out, x)
        else:
            self._enter(dist.reduce_scatter, out, list(x.split(list(sizes))))  # NCCL: a group of reductions
        return out

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends runs of rows to each rank in turn, and returns the runs that they sent here."""
        if self.size == 1:
            return x
        out = x.new_empty(sum(received), *x.shape[1:])
        as_bytes = (each.unsqueeze(-1).view(torch.uint8) for each in (out, x))  # NCCL lacks some dtypes, such as int16
        self._enter(dist.all_to_all_single, *as_bytes, list(received), list(sent))
        return out

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """Overwrites `x`, which is contiguous, with that of rank `source`."""
        if self.size > 1:
            self._enter(dist.broadcast, x, group_src=source)
        return x

    def _enter(self, collective: Callable[..., T], *arguments: object, **options: object) -> T:
        return on_host(partial(self._run, collective), *arguments, **options)

    def _run(self, collective: Callable[..., T], *arguments: object, **options: object) -> T:
        self.entered += 1
        self.waiting = True
        result = collective(*arguments, group=self.handle, **options)
        self.waiting = False
        return result

    def gather_numbers(self, *numbers: int) -> list[list[int]]:
        """Returns, for each of `numbers`, every rank's value. The group must be a CPU group."""
        return self.all_gather(torch.tensor(numbers)).T.tolist()

    def gather_objects(self, value: T) -> list[T]:
        """Returns every rank's value. The group must be a CPU group, and this is too slow for use within a step."""
        values = [value] * self.size
        if self.size > 1:
            self._enter(dist.all_gather_object, values, value)
        return values

    def publish(self, value: object) -> None:
        """Sends a value from the first rank to the others' `receive`. The group must be a CPU group."""
        if self.size > 1:
            for frame in to_frames(value):
                self.broadcast(frame)

    def receive(self) -> Any:
        """Sleeps until the first rank publishes a value, and returns it."""
        return from_frames(self.broadcast)
