"""This module puts FlashInfer's all-reduce for NVLink, which is TensorRT-LLM's, beside torch's.

Its ranks write their summands straight into each other's buffers, and poll those until no word is -0.0. It sends that
value as 0.0. So it needs no barrier, and reads a summand wherever it lies. Three buffers take turns by a counter on the
device, so a graph can replay it. Both methods add in rank order and in FP32, which leaves the same bits on every rank.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module
from kimi_launch.workers.distributed.flashinfer.workspace import CommBackend, build_together
from kimi_launch.workers.distributed.group import Group, SmallAllReduce
from kimi_launch.workers.distributed.symmetric import BUFFER_BYTES, DTYPES, VECTOR_BYTES, trial_summand, try_all_reduce
from kimi_launch.workers.distributed.trials import Timing, time_together, together
from kimi_launch.workers.spec.collectives import LAMPORT_BUFFER_BYTES, ONE_SHOT_ALL_REDUCE, size_classes
from kimi_launch.workers.spec.settings import EngineSettings

STRATEGIES = {"one-shot": "ONESHOT", "two-shot": "TWOSHOT"}  # FlashInfer's names for its methods
MAX_ROW_BYTES = 8 * 1024 * VECTOR_BYTES  # A row gets one cluster of 8 blocks, and a thread one vector.


class LamportAllReduce:
    """This object holds FlashInfer's workspace. Its calls share that, so they must not overlap."""

    def __init__(self, backend: CommBackend) -> None:
        self._ranks = ranks = backend.Get_size()
        self._module = flashinfer_module("comm.trtllm_mnnvl_ar")
        mapping = flashinfer_module("comm.mapping").Mapping(world_size=ranks, rank=backend.Get_rank(), tp_size=ranks)
        self._module.get_trtllm_mnnvl_comm_module()  # loaded now, while a failure leaves no other rank spinning
        self._workspace = self._module.MNNVLAllReduceFusionWorkspace(
            mapping, buffer_size_in_bytes=LAMPORT_BUFFER_BYTES, comm_backend=backend
        )

    def takes(self, x: Tensor, method: str) -> bool:
        width, row_bytes = x.shape[-1], x.shape[-1] * x.itemsize
        if row_bytes % VECTOR_BYTES or row_bytes > MAX_ROW_BYTES:
            return False
        problem = self._ranks, x.numel() // width, width, x.dtype, self._strategy(method)
        return bool(self._workspace.is_buffer_size_sufficient(*problem))

    def __call__(self, x: Tensor, method: str) -> Tensor:
        rows = x.view(-1, x.shape[-1])
        if rows.data_ptr() % VECTOR_BYTES:  # FlashInfer does not check this.
            rows = rows.clone()
        total: Tensor = self._module.trtllm_mnnvl_allreduce(
            rows, self._workspace, launch_with_pdl=True, strategy=self._strategy(method)
        )
        return total.view_as(x)

    def close(self) -> None:
        self._workspace.destroy()

    def _strategy(self, method: str) -> Any:
        return self._module.MNNVLAllreduceFusionStrategy[STRATEGIES[method]]


class FastestAllReduce:
    """This all-reduce gives each message to the method that was the fastest for its size class."""

    def __init__(self, symmetric: SmallAllReduce, lamport: LamportAllReduce, methods: Mapping[int, str]) -> None:
        """`methods` has a method for each class's largest size in bytes, in ascending order."""
        self._symmetric, self._lamport, self.methods = symmetric, lamport, methods
        self.name = ONE_SHOT_ALL_REDUCE.name + (f"+{symmetric.name}" if symmetric.name in methods.values() else "")

    def staging(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor | None:
        """Torch's buffer serves every method."""
        return self._symmetric.staging(shape, dtype, offset)

    def __call__(self, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        method = next((method for limit, method in self.methods.items() if x.nbytes <= limit), None)
        if method in STRATEGIES and self._lamport.takes(x, method):
            return self._lamport(x, method)
        return self._symmetric(x, group)


def open_all_reduce(
    settings: EngineSettings, group: Group, cpu_group: Group, report: Callable[[Timing], None]
) -> FastestAllReduce | None:
    """Tries and times FlashInfer's methods, on a group that has torch's. Returns None if torch's is always faster."""
    lamport = build_together(cpu_group, LamportAllReduce)
    trial = _Trial(lamport, group, cpu_group, settings.model.hidden_size)
    trial.check()
    methods = trial.fastest_methods(report, with_torch=not ONE_SHOT_ALL_REDUCE.is_named(settings))
    if STRATEGIES.keys().isdisjoint(methods.values()):
        together(cpu_group, lamport.close)
        return None
    return FastestAllReduce(trial.symmetric, lamport, methods)


class _Trial:
    """The trial's messages are rows of the model's hidden size."""

    def __init__(self, lamport: LamportAllReduce, group: Group, cpu_group: Group, width: int) -> None:
        assert group.handle is not None
        assert group.symmetric is not None
        self._lamport, self._cpu_group, self._width = lamport, cpu_group, width
        self._handle, self.symmetric = group.handle, group.symmetric

    def check(self) -> None:
        """The two methods alternate, as in a step. Each call clears the buffer that the one before has used."""
        for seed, (dtype, largest, method) in enumerate(product(DTYPES, (False, True), STRATEGIES)):
            fitting = [x for x in self._messages(dtype) if self._lamport.takes(x, method)]
            # The small one is narrower than the stream and lies further on in the buffer, as some of the MoE's do.
            narrow = self.symmetric.staging((1, max(self._width // 16, 1) * 8), dtype, offset=self._width)
            x = fitting[-1] if largest or narrow is None else narrow
            x.copy_(trial_summand(x.shape, self._cpu_group, seed))
            all_reduce = partial(self._lamport, method=method)
            try_all_reduce(all_reduce, x, self._handle, self._cpu_group, ONE_SHOT_ALL_REDUCE.way_out)

    def fastest_methods(self, report: Callable[[Timing], None], *, with_torch: bool) -> dict[int, str]:
        methods = {}
        for x in self._messages(torch.bfloat16):
            calls = {self.symmetric.name: partial(self.symmetric, x, self._handle)} if with_torch else {}
            calls |= {each: partial(self._lamport, x, each) for each in STRATEGIES if self._lamport.takes(x, each)}
            x.zero_()
            seconds = time_together(self._cpu_group, calls, ONE_SHOT_ALL_REDUCE.way_out)
            report(timing := Timing(ONE_SHOT_ALL_REDUCE.key, len(x), seconds))
            methods[x.nbytes] = timing.fastest
        return methods

    def _messages(self, dtype: torch.dtype) -> list[Tensor]:
        """Returns each size class's largest message. Like a layer's summand, it lies in torch's buffer."""
        classes = size_classes(BUFFER_BYTES // (self._width * dtype.itemsize))
        staged = (self.symmetric.staging((rows, self._width), dtype) for rows in classes)
        return [x for x in staged if x is not None]
