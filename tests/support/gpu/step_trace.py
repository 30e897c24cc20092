"""Counts what a step on `meta` tensors would put on a GPU's stream: kernels, memsets, copies and collectives.

A library product counts once, although cuBLAS may split one in two.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kimi_launch.workers.distributed.symmetric import BUFFER_BYTES, SymmetricAllReduce
from kimi_launch.workers.messages import Request
from kimi_launch.workers.model.aux_stream import AuxStream
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.startup.step_time import torch_kernel_work
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.gpu.meta import META, meta_rank
from tests.support.gpu.triton_trace import recorded_launches

NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
FUSED_ON_CUDA = {"rms_norm"}  # on `meta` it would fall into its parts
# Allowances for what takes several passes on CUDA when its rows are as long as a vocabulary.
SEVERAL_LAUNCHES = {"sort": 12, "topk": 12, "cumsum": 2, "index_put_": 2, "logsumexp": 8}
NCCL_DTYPES = {torch.int8, torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double}


class StepTrace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.collectives = Counter(), Counter()
        self.aux_launches = 0  # those of them that are on the auxiliary stream
        self.calls_by_group = Counter()
        self.collective_bytes = Counter()  # of each call's largest argument
        self.bytes, self.flops = Counter(), Counter()  # of torch's products, as "gemm", and its other kernels

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        with self:  # under inference mode, composites such as `contiguous` and `linear` arrive whole
            result = NotImplemented if name in FUSED_ON_CUDA else operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = operator(*args, **kwargs)
        if operator.namespace in ("c10d", "symm_mem"):
            self.collectives[name.strip("_")] += 1
            groups = [each for each in args if isinstance(each, torch.ScriptObject)][:1]
            self.calls_by_group.update(map(torch.distributed.ProcessGroup.unbox, groups))
            messages = [[each for each in tree_leaves(arg) if isinstance(each, torch.Tensor)] for arg in args]
            assert {each.dtype for parts in messages for each in parts} <= NCCL_DTYPES
            self.collective_bytes[name.strip("_")] += max(sum(each.nbytes for each in parts) for parts in messages)
        elif not (operator.is_view or torch.Tag.inplace_view in operator.tags or name in NO_LAUNCH):
            if any(isinstance(each, torch.Tensor) and each.is_meta and each.numel() for each in tree_leaves(result)):
                self.launches[f"torch {name}"] += SEVERAL_LAUNCHES.get(name, 1)
                moved, flops, _ = torch_kernel_work(name, args, result)
                self.bytes["gemm" if flops else "torch"] += moved
                self.flops["gemm"] += flops
            if name in PRODUCTS and (copies := _copies_around_product(args, result)):
                self.launches["torch copy for a product"] += copies
        return result


def _copies_around_product(args, result):
    """BLAS needs a unit stride in each matrix, and adds only onto its result."""
    *added, left, right = (each for each in args if isinstance(each, torch.Tensor))
    return sum(1 not in matrix.stride()[-2:] for matrix in (left, right, result)) + sum(x is not result for x in added)


@contextmanager
def traced():
    """Yields a `StepTrace`, which is complete at the end of the block."""
    fork = AuxStream.fork

    @contextmanager
    def counted_fork(stream):
        before = len(launches) + trace.launches.total()
        with fork(stream):
            yield
        trace.aux_launches += len(launches) + trace.launches.total() - before

    with recorded_launches() as launches, StepTrace() as trace, patch.object(AuxStream, "fork", counted_fork):
        yield trace
    trace.launches.update(f"triton {launch.name.strip('_').removesuffix('_kernel')}" for launch in launches)


@contextmanager
def meta_symmetric_memory(ranks):
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        library.impl("multimem_all_reduce_", lambda staged, reduce_op, group_name: staged, "Meta")
        for name in ("one_shot_all_reduce_out", "two_shot_all_reduce_out"):
            library.impl(name, lambda staged, reduce_op, group_name, out: out, "Meta")
        yield SymmetricAllReduce(torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=META), ranks)


def trace_decode_step(settings, sequences, sampling, symmetric=False):
    """The last rank's second decode step, planned ahead as in steady serving. No launch depends on the context."""
    pools, layout = PoolSizes(2 * sequences + 1), settings.parallel_config
    scheduler = Scheduler(settings, pools)
    for index in range(sequences):
        scheduler.add_request(Request(id=index, prompt=[index], max_tokens=9, sampling=sampling))

    def step(runner, plan):
        plan.num_tokens_across_dp = (plan.tokens,) * layout.dp_size if layout.dp_size > 1 else ()
        assert runner.start(plan).token_ids.shape == (sequences,)
        following = scheduler.schedule()
        scheduler.update_from_output(plan, ModelRunnerOutput([5] * sequences))
        return following

    with (
        meta_symmetric_memory(layout.attn_tp_size) if symmetric else nullcontext() as all_reduce,
        meta_rank(settings, pools, layout.world_size - 1, all_reduce) as (runner, _, _),
    ):
        with recorded_launches(keep=False):
            plan = step(runner, step(runner, scheduler.schedule()))
        with traced() as trace:
            step(runner, plan)
    return trace
