"""A fallback's cost is estimated by counting the work of a rank's steps on `meta` tensors.

A kernel that has failed cannot be timed, and every rank must come to the same verdict. So nothing here is measured.
The rates are assumed, and are roughly a B200's. Only the ratio of two estimates is ever used.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.suite import Kernels, load_kernels
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.model.weights import Weights, torch_dtype
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.dummy_rank import FakeGroup, fake_parallel_state
from kimi_launch.workers.startup.self_check.arguments import named_tensors, shapes_text
from kimi_launch.workers.startup.warm_up import prefill_plan
from kimi_launch.workers.step import SchedulerOutput, Verify

KERNEL_S = 4e-6  # what the smallest kernel takes on the device
HOST_LAUNCH_S = 20e-6  # what Python takes to launch one, outside a graph
MEMORY_BYTES_PER_S = 5.6e12
BF16_FLOPS, FP32_FLOPS = 1.2e15, 6e13
SYMMETRIC_COLLECTIVE_S, NCCL_COLLECTIVE_S = 12e-6, 50e-6
LINK_BYTES_PER_S = 3e11
CONTEXT_TOKENS = 8192  # before each decode

_META = torch.device("meta")
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "index_copy_", "index_add_", "scatter_"}
_CACHES = {"pages", "state", "window", "records", "keys", "cache"}  # arguments of which a kernel touches only a part


@dataclass(frozen=True)
class KernelTime:
    """A kernel time is a number of launches, and the seconds that they take on the device."""

    launches: float = 0.0
    device_s: float = 0.0

    @classmethod
    def of_kernel(cls, nbytes: float, flops: float = 0.0, dtype: torch.dtype = torch.bfloat16) -> "KernelTime":
        rate = FP32_FLOPS if dtype == torch.float32 else BF16_FLOPS
        return cls(1, KERNEL_S + max(nbytes / MEMORY_BYTES_PER_S, flops / rate))

    def __add__(self, other: "KernelTime") -> "KernelTime":
        return KernelTime(self.launches + other.launches, self.device_s + other.device_s)

    def __mul__(self, factor: float) -> "KernelTime":
        return KernelTime(self.launches * factor, self.device_s * factor)


@dataclass
class StepCount:
    """A step count holds one step's work, with each operator counted as one fused kernel and as its torch version."""

    name: str
    in_graph: bool
    collectives: int = 0
    collective_bytes: int = 0
    between_operators: KernelTime = KernelTime()
    fused: dict[str, KernelTime] = field(default_factory=lambda: defaultdict(KernelTime))
    in_torch: dict[str, KernelTime] = field(default_factory=lambda: defaultdict(KernelTime))

    def seconds(self, torch_operators: Collection[str], *, graphs: bool, symmetric: bool) -> float:
        operators = (self.in_torch[name] if name in torch_operators else self.fused[name] for name in OPERATORS)
        work = sum(operators, self.between_operators)
        latency_s = SYMMETRIC_COLLECTIVE_S if symmetric else NCCL_COLLECTIVE_S
        device_s = work.device_s + self.collectives * latency_s + self.collective_bytes / LINK_BYTES_PER_S
        host_s = 0.0 if graphs and self.in_graph else (work.launches + self.collectives) * HOST_LAUNCH_S
        return max(device_s, host_s)


@torch.inference_mode()
def count_steps(settings: EngineSettings) -> list[StepCount]:
    """Counts the smallest and the largest decode step, a verification if the recipe drafts, and the largest prefill."""
    settings = settings.as_one_stage()
    context = min(CONTEXT_TOKENS, settings.max_seq_len - 1 - settings.max_draft_len)
    eager = replace(settings, cuda_graph_batch_sizes=(), drafter=None, host_cache_size=0)
    counter = _StepCounter(settings)
    ctx = ModelContext(
        eager,
        fake_parallel_state(settings.parallel_config, 0, _META, partial(_CountedGroup, counter)),
        counter.kernels(),
    )
    model = KimiModel(ctx, Weights.allocate(eager, 0, _META))
    runner = ModelRunner(model, KVCacheTensors(eager, PoolSizes(1), _META), Sampler(ctx))
    steps = []
    for name, plan in _typical_plans(settings, max(context, 1)):
        if settings.parallel_config.dp_size > 1:
            plan.num_tokens_across_dp = (plan.tokens,) * settings.parallel_config.dp_size
        step = counter.step = StepCount(name, in_graph=bool(settings.cuda_graph_batch_sizes) and not plan.prefills)
        with counter.rest:
            runner.start(plan)
        step.between_operators = counter.rest.take()
        if step.in_graph:  # torch reads the whole width of a page table, and a graph's is that of max_seq_len
            for operator in ("mla_decode", "indexer_decode"):
                step.in_torch[operator] *= settings.max_seq_len / max(context, 1)
        if settings.drafter and not plan.prefills:
            _attend_as_drafter(counter.kernels(), settings, settings.drafter, plan)
        steps.append(step)
    return steps


def _attend_as_drafter(
    kernels: Kernels, settings: EngineSettings, drafter: DrafterConfig, plan: SchedulerOutput
) -> None:
    """Of a draft pass only the attention is counted, over a graph's table. Under DSA nothing else calls that kernel."""
    mla, requests = drafter.mla, len(plan.decode_slots) + len(plan.verifies)
    heads = settings.parallel_config.decode_heads(mla.num_attention_heads) * settings.max_draft_len
    query = torch.empty(requests, heads, mla.row_width, dtype=torch_dtype(settings.dtype), device=_META)
    pages = query.new_empty(1, settings.tokens_per_block, mla.row_width)
    table = query.new_empty(requests, settings.pages_for(mla.sliding_window or settings.max_seq_len), dtype=torch.int32)
    for _ in range(drafter.num_hidden_layers):
        kernels.mla_decode(query, pages, table, table[:, 0], mla.kv_lora_rank, 1.0)


def _typical_plans(settings: EngineSettings, context: int) -> Iterator[tuple[str, SchedulerOutput]]:
    largest = max(settings.cuda_graph_batch_sizes, default=min(settings.max_batch_size, settings.max_num_tokens))
    for size in sorted({1, largest}):
        plan = SchedulerOutput(
            decode_slots=[RESERVED] * size, decode_positions=[context] * size, decode_token_ids=[0] * size
        )
        yield f"a decode step at batch {size}", plan
    if settings.max_draft_len:
        run = Verify(RESERVED, context - 1, [0] * min(1 + settings.max_draft_len, settings.max_seq_len - 1))
        yield "a step that verifies one request's drafts", SchedulerOutput(verifies=[run])
    prefill = prefill_plan(settings, settings.max_num_tokens)
    yield f"a prefill of {prefill.tokens:,} tokens", prefill


class _TorchCounter(TorchDispatchMode):
    """This mode adds up the kernels that torch would launch."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._work = KernelTime()

    def take(self) -> KernelTime:
        work, self._work = self._work, KernelTime()
        return work

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, composites such as `linear` arrive whole
            result = operator.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = operator(*args, **kwargs or {})
            name = operator.overloadpacket.__name__
            if not operator.is_view and name not in _NO_KERNEL and _device_bytes(result):
                self._work += KernelTime.of_kernel(*torch_kernel_work(name, args, result))
        return result


def torch_kernel_work(name: str, args: Sequence[Any], result: Any) -> tuple[int, int, torch.dtype]:
    """Returns the bytes that one of torch's kernels moves, and the FLOPs of a product with their dtype."""
    if name in _GATHERS:
        return 2 * _device_bytes(result), 0, torch.bfloat16
    if name in _SCATTERS:
        return 2 * _device_bytes(args[1:]), 0, torch.bfloat16
    if name in _PRODUCTS:
        right = [each for each in args if isinstance(each, Tensor)][-1]
        return _device_bytes((args, result)), 2 * result.numel() * right.shape[-2], right.dtype
    return _device_bytes((args, result)), 0, torch.bfloat16


class _StepCounter:
    """The counter stands in for every operator. Layers repeat their calls, so each distinct one is traced once."""

    def __init__(self, settings: EngineSettings) -> None:
        self.step = StepCount("", in_graph=False)
        self.rest = _TorchCounter()
        self._experts = settings.model.moe.num_experts
        self._torch = load_kernels(dict.fromkeys(OPERATORS, "torch"), _META)
        self._traced: dict[tuple[str, str], tuple[Any, KernelTime, KernelTime]] = {}

    def kernels(self) -> Kernels:
        counted: dict[str, Any] = {operator: partial(self._call, operator) for operator in OPERATORS}
        return Kernels(**counted)

    def _call(self, operator: str, /, *args: Any, **kwargs: Any) -> Any:
        torch_version = getattr(self._torch, operator)
        arguments = inspect.signature(torch_version).bind(*args, **kwargs).arguments
        if (key := (operator, shapes_text(arguments))) not in self._traced:
            with _disable_current_modes(), _TorchCounter() as counter:
                result = torch_version(*args, **kwargs)
            self._traced[key] = result, self._fused_kernel(operator, arguments, result), counter.take()
        result, fused, in_torch = self._traced[key]
        self.step.fused[operator] += fused
        self.step.in_torch[operator] += in_torch
        return result

    def _fused_kernel(self, operator: str, arguments: dict[str, Any], result: Any) -> KernelTime:
        """Attention's reads and arithmetic are left out, which can only make a fallback seem costlier."""
        nbytes = _device_bytes([result, *(value for name, value in arguments.items() if name not in _CACHES)])
        if operator == "fp8_linear":
            return KernelTime.of_kernel(nbytes, 2 * len(result) * arguments["values"].numel())
        if operator != "experts":
            return KernelTime.of_kernel(nbytes)
        held, outputs, _ = arguments["gate_up"].values.shape
        rows_per_expert = arguments["expert_ids"].numel() / self._experts
        unchosen = math.exp(-rows_per_expert) * _device_bytes([arguments["gate_up"], arguments["down"]])
        return KernelTime.of_kernel(nbytes - unchosen, 3 * held * rows_per_expert * outputs * result.shape[1])


class _CountedGroup(FakeGroup):
    def __init__(self, counter: _StepCounter, size: int, rank: int) -> None:
        super().__init__(size, rank)
        self._counter = counter

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._counted(super().all_reduce, x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._counted(super().all_gather, x)

    def reduce_scatter_rows(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        return self._counted(lambda rows: rows[: sizes[self.rank]], x)

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return self._counted(lambda rows: rows, x)

    def _counted(self, collective: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self.size > 1:
            self._counter.step.collectives += 1
            self._counter.step.collective_bytes += x.nbytes
        return collective(x)


def _device_bytes(values: Any) -> int:
    return sum(tensor.nbytes for _, tensor in named_tensors(values) if tensor.is_meta)
