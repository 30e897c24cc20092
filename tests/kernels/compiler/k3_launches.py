"""The Triton launches of real steps of a few-layer Kimi K3 rank, recorded on `meta` tensors."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.dsa.types import Selection
from kimi_launch.kernels.registry.compiler_faults import FAULTS, Compiler
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.kernels.registry.tuning_file import CHOICES
from kimi_launch.kernels.sampling import Noise, TopKTopP
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weight_formats import PLAIN
from kimi_launch.workers.startup.dummy_rank import few_layers
from kimi_launch.workers.startup.warm_up import warm_up_plans
from kimi_launch.workers.step import Prefill, SchedulerOutput, Verify
from tests.support.golden import K3_SHAPES
from tests.support.gpu.meta import META, meta_rank
from tests.support.gpu.triton_trace import recorded_launches
from tests.support.workers.engines import settings_for

# The most that one block may use, from CUDA's table of compute capabilities.
SHARED_BYTES = {90: 227 * 1024, 100: 227 * 1024, 103: 227 * 1024, 120: 99 * 1024}
MOST_TOKENS = 8192

TEP16, DEP16 = ParallelConfig(16, 16), ParallelConfig(16, 16, dp_size=16)
DRAFTER = read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes"))
K31 = {"shapes": "kimi-k3.1-shapes"}
DEPLOYMENTS = {
    "TEP16": {"parallel_config": TEP16, "max_draft_len": 7, "drafter": DRAFTER, "moe_split_projections": True},
    "DEP16": {"parallel_config": DEP16, "max_draft_len": 7},
    "DEP16 FP8": {"parallel_config": DEP16, "fp8_cache": True, "fp8_weights": True, "fp8_activations": True},
    "TEP16 FP8 cache": {"parallel_config": TEP16, "fp8_cache": True, "fp8_activations": True},
    "TEP8 DCP8": {"parallel_config": ParallelConfig(8, 8, dcp_size=8), "max_draft_len": 7},
    "TEP8 FP8": {"parallel_config": ParallelConfig(8, 8), "fp8_weights": True, "moe_split_projections": True},
    "DP4xTP4 DCP4": {"parallel_config": ParallelConfig(16, 16, dp_size=4, dcp_size=4)},
    "TEP32": {"parallel_config": ParallelConfig(32, 32)},
    "TEP16 plain experts": {"parallel_config": TEP16, "expert_format": PLAIN},
    "TEP16 NVFP4": {"parallel_config": TEP16, "shapes": "kimi-k3-nvfp4-shapes"},
    "K3.1 TEP16 DCP2": {
        **K31,
        "parallel_config": ParallelConfig(16, 16, dcp_size=2),
        "max_draft_len": 7,
        "drafter": read_drafter_config(K3_SHAPES.with_name("kimi-k3.1-dspark-shapes")),
    },
    "K3.1 DEP16": {**K31, "parallel_config": DEP16},
    "K3.1 DEP16 FP8 cache": {**K31, "parallel_config": DEP16, "fp8_cache": True, "max_draft_len": 7},
}
# Between them these launch every kernel. A sample takes the last variant, so FP8 comes last.
SAMPLED_DEPLOYMENTS = ("TEP16", "K3.1 TEP16 DCP2", "DEP16 FP8")


class Step(NamedTuple):
    plan: SchedulerOutput
    launches: list
    warming_up: bool


class Gpu(NamedTuple):
    """All that a wrapper asks about its GPU. Targets that give the same answers share one recording."""

    shared_bytes: int
    major: int
    faulty_compiler: Compiler | None

    @classmethod
    def of(cls, capability):
        compiler = Compiler(triton.__version__, divmod(capability, 10))
        return cls(
            SHARED_BYTES[capability],
            capability // 10,
            compiler if any(fault.affects(compiler) for fault in FAULTS) else None,
        )

    @contextmanager
    def pretended(self):
        with (
            patch("kimi_launch.kernels.common.triton_common.shared_bytes", lambda _: self.shared_bytes),
            patch("kimi_launch.kernels.common.triton_common.major_capability", lambda _: self.major),
            patch("kimi_launch.kernels.registry.tuning.this_compiler", lambda: self.faulty_compiler),
        ):
            yield


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device=META)


def k3_settings(expert_format=None, shapes=K3_SHAPES.name, **changes):
    sizes = {"max_batch_size": 256, "max_num_tokens": MOST_TOKENS, "max_seq_len": 131072}
    policy = KernelPolicy("triton", capability=(10, 0))
    settings = few_layers(
        settings_for(K3_SHAPES.with_name(shapes), dtype="bfloat16", kernels=policy, **sizes, **changes)
    )
    moe = replace(settings.model.moe, expert_format=expert_format or settings.model.moe.expert_format)
    return replace(settings, model=replace(settings.model, moe=moe))


def _settings_on(deployment, gpu):
    """Preflight refuses `fp8_activations` on all GPUs but sm_100 and sm_103."""
    settings = k3_settings(**DEPLOYMENTS[deployment])
    return replace(settings, fp8_activations=settings.fp8_activations and gpu.major == 10)


def odd_plans(settings):
    """Steps of sizes that warm-up does not take, whose parts start at odd rows."""
    for decodes, tokens in [(3, 0), (61, 0), (255, 0), (0, 17), (5, 700), (1, 3001)]:
        yield SchedulerOutput(
            decode_slots=[RESERVED] * decodes,
            decode_positions=[999] * decodes,
            decode_token_ids=[0] * decodes,
            prefills=[Prefill(RESERVED, 77, [0] * tokens, True, [])] if tokens else [],
            verifies=[Verify(RESERVED, 9, [0] * 3)] if settings.max_draft_len and decodes < 9 else [],
        )


@cache
def k3_steps(deployment, gpu):
    """A rank's warm-up, and then some other steps."""
    settings, steps = _settings_on(deployment, gpu), []
    with gpu.pretended(), meta_rank(settings, 4096) as (runner, _, _):
        for plans in (warm_up_plans, odd_plans):
            for plan in plans(settings):
                plan.num_tokens_across_dp = (
                    (plan.tokens,) * settings.parallel_config.dp_size if settings.parallel_config.dp_size > 1 else ()
                )
                steps.append(Step(plan, _launches_of(runner, plan), plans is warm_up_plans))
    return steps


def other_tilings(deployment, gpu):
    """Yields the warm-up's launches with each other value of one setting, as a tuning file may ask for them."""
    settings, known = _settings_on(deployment, gpu), set()
    with gpu.pretended(), meta_rank(settings, 4096) as (runner, _, _):
        for plan in warm_up_plans(settings):
            with trying({}) as defaults:
                _launches_of(runner, plan)
            changes = [_changes(key, config) for key, config in defaults.items() if key not in known]
            known.update(defaults)
            for together in zip_longest(*changes):  # one change to each kernel at once, which saves steps
                with trying(dict(filter(None, together))):
                    launches = _launches_of(runner, plan)
                yield from launches


def _changes(key, config):
    choices = CHOICES[key.kernel].items()
    return [(key, {**config, name: value}) for name, values in choices for value in values if value != config[name]]


def _launches_of(runner, plan):
    """With zeros for whatever the step reads back."""

    def zeros(tensor):
        return torch.zeros_like(tensor, device="cpu")

    reads = patch.multiple(torch.Tensor, cpu=zeros, tolist=lambda tensor: zeros(tensor).numpy().tolist())
    with recorded_launches() as launches, reads:
        runner.execute_model(plan)
    return launches


def draw_launches():
    """Five kinds of call, with the rows and first ids of several steps and ranks."""
    from kimi_launch.kernels.sampling.triton_impl import draw

    vocabulary = k3_settings(parallel_config=TEP16).model.vocab_size
    with recorded_launches() as launches:
        for rows, rank in ((1, 0), (16, 1), (61, 15), (2048, 2)):
            share, whole = (empty(torch.float32, rows, vocabulary // ranks) for ranks in (16, 1))
            numbers = empty(torch.float32, rows)
            noise, limits = Noise(numbers, numbers.long()), TopKTopP(numbers.int(), numbers)
            for options in ((), (noise,)):
                draw(share, rank * share.shape[1], *options)
                draw(whole, rank, *options)
            draw(whole, 0, noise, limits)
    return launches


def guard_launches():
    """A step makes these only where FlashInfer is installed."""
    from kimi_launch.kernels.dsa.attention.trtllm_gen_impl import prepare_inputs
    from kimi_launch.kernels.mla.decode.flashinfer_guards import clear_empty_sequences, hide_stale_rows
    from kimi_launch.kernels.mla.decode.flashinfer_runs import fold_runs, unfold_runs
    from kimi_launch.kernels.mla.prefill.trtllm_gen_impl import carry_round

    lengths, table = empty(torch.int32, 16), empty(torch.int32, 16, 48)
    with recorded_launches() as launches:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn):
            hide_stale_rows(empty(dtype, 65536, 64, 576), table, lengths)
        for heads in (6, 96):
            clear_empty_sequences(empty(torch.bfloat16, 16, heads, 512), empty(torch.float32, 16, heads), lengths)
        runs, query = VerifyMetadata(empty(torch.int32, 3, 16), 16, 8), empty(torch.bfloat16, 16, 6, 576)
        out, lse = empty(torch.bfloat16, 16, 48, 512), empty(torch.float32, 16, 48)
        for dtype, row_scale in ((torch.bfloat16, None), (torch.float8_e4m3fn, empty(torch.float32, 1))):
            pages = empty(dtype, 65536, 64, 576)
            fold_runs(query.to(dtype), pages, table, lengths, runs, 48)
            unfold_runs(out, lse, query, pages, table, lengths, 0.1, row_scale, runs)
            prepare_inputs(query, Selection(empty(torch.int32, 16, 2048), lengths), dtype)
        carry_round(out[..., :128], lse, out.float(), lse, is_first=False, is_last=False)
    return launches


def mxfp8_launches():
    """A step makes this one only on sm_100 and sm_103."""
    from kimi_launch.kernels.moe.fused_moe.triton_mxfp8 import quantise

    with recorded_launches() as launches:
        quantise(empty(torch.bfloat16, 16, 3584))
    return launches


def every_launch(capability, deployments):
    steps = [step for name in deployments for step in k3_steps(name, Gpu.of(capability))]
    return [*draw_launches(), *guard_launches(), *mxfp8_launches(), *(each for step in steps for each in step.launches)]
