"""Warm-up meets every kernel variant that serving can, at K3's shapes. Launches are recorded on `meta` tensors."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.startup.dummy_rank import few_layers
from kimi_launch.workers.startup.warm_up import warm_up_plans
from kimi_launch.workers.step import NewRequestData, Prefill, SchedulerOutput, Verify
from tests.support.golden import K3_SHAPES, ROOT
from tests.support.gpu.meta import meta_rank
from tests.support.gpu.triton_trace import recorded_launches
from tests.support.workers.engines import settings_for

SAMPLINGS = [
    SamplingParams(),
    SamplingParams(temperature=1.0),
    SamplingParams(temperature=0.5, top_k=5, frequency_penalty=1.0),
]
RECIPES = {
    "TEP16 with DCP4 and DSpark": {
        "parallel_config": ParallelConfig(16, 16, dcp_size=4),
        "fp8_cache": True,
        "fp8_activations": True,
        "dspark": True,
    },
    "DEP16 with FP8 weights": {
        "parallel_config": ParallelConfig(16, 16, dp_size=16),
        "fp8_weights": True,
        "moe_max_num_tokens": 16384,
    },
    "DP2xTP2 with FP8 weights": {"parallel_config": ParallelConfig(4, 4, dp_size=2), "fp8_weights": True},
    "K3.1 in NVFP4, with DCP2 and drafts": {
        "parallel_config": ParallelConfig(8, 8, dcp_size=2),
        "shapes": K3_SHAPES.with_name("kimi-k3.1-nvfp4-shapes"),
    },
}


def k3_settings(dspark=False, shapes=K3_SHAPES, **changes):
    limits = {"max_batch_size": 24, "max_num_tokens": 3000, "max_seq_len": 50_000, "cuda_graph_batch_sizes": (3, 16)}
    limits["cuda_graph_prefill_tokens"] = (32, 384)
    drafter = read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes")) if dspark else None
    settings = settings_for(shapes, dtype="bfloat16", max_draft_len=5, drafter=drafter, **limits | changes)
    settings = few_layers(replace(settings, kernels=KernelPolicy(capability=(10, 0))))
    return replace(settings, model=replace(settings.model, attn_res_block_size=2))


def any_size(rng, largest):
    return min(int((largest + 1) ** rng.random()), largest)


def random_plan(rng, settings):
    slots = list(range(1, 1 + any_size(rng, settings.max_batch_size)))
    plan = SchedulerOutput(new_requests=[NewRequestData(1, rng.choice(SAMPLINGS), [], [])], proposing=slots)
    kinds = rng.choice(["d", "p", "v", "dv", "ddddp", "dvp"])
    for slot in slots:
        prefix_len, kind = any_size(rng, settings.max_seq_len - settings.max_num_tokens), rng.choice(kinds)
        if kind == "p":
            tokens = [0] * any_size(rng, settings.max_num_tokens // len(slots))
            checkpoints = rng.choice([(), ((any_size(rng, len(tokens)), 25),)])
            plan.prefills.append(
                Prefill(slot, rng.choice([0, prefix_len]), tokens, rng.random() < 0.7, [], checkpoints)
            )
        elif kind == "v":
            plan.verifies.append(Verify(slot, prefix_len, [0] * rng.randint(2, 6), rng.choice([None, 25]), slot % 3))
        else:
            plan.decode_slots.append(slot)
            plan.decode_positions.append(prefix_len)
            plan.decode_token_ids.append(0)
    if (replicas := settings.parallel_config.dp_size) > 1:
        plan.any_prefills = bool(plan.prefills) or rng.random() < 0.3
        past_a_piece = min(settings.max_expert_tokens // replicas + any_size(rng, 16), settings.max_num_tokens)
        busy = [rng.choice([past_a_piece, any_size(rng, settings.max_num_tokens)]) for _ in range(any_size(rng, 15))]
        plan.num_tokens_across_dp = (
            (plan.tokens, *busy, *[1] * 15)[:replicas] if plan.any_prefills else (plan.tokens,) * replicas
        )
    return plan


def variants_missed(name):
    """Triton's own keys for its cache of compiled kernels, and the keys by which a tuning file could add to them."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend, binders = make_backend(GPUTarget("cuda", 100, 32)), {}

    def variants(launches):
        for kernel, _, args, kwargs in launches:
            if kernel not in binders:
                binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
            _, specialisation, options = binders[kernel](*args, **kwargs)
            yield repr((kernel.fn.__name__, dict(zip(kernel.arg_names, specialisation, strict=True)), options))

    settings, rng = k3_settings(**RECIPES[name]), random.Random(0)
    with meta_rank(settings, pages=64) as (runner, _, _):
        with recorded_launches() as launches, trying({}) as tunable:
            for plan in warm_up_plans(settings):
                runner.start(plan)
            for graph in runner.graphs():
                graph.run()
        known = {*variants(launches), *map(repr, tunable)}
        with recorded_launches() as launches, trying({}) as tunable:
            for _ in range(60):
                runner.start(random_plan(rng, settings))
        return {"known": len(known), "missed": sorted({*variants(launches), *map(repr, tunable)} - known)}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_no_later_shape_causes_a_compilation(name):
    """In a process of its own, since the interpreter takes other tiles."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.workers.startup.test_warm_up", name]
    found = json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert found["known"] > 20
    assert not found["missed"], "\n".join(found["missed"])


if __name__ == "__main__":
    print(json.dumps(variants_missed(sys.argv[1]), indent=1))
