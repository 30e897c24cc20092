"""The self-check meets every variant that a whole K3 rank's warm-up compiles. Launches are recorded on `meta`."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS, KernelPolicy
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.startup import dummy_rank
from kimi_launch.workers.startup.self_check.probe_steps import ProbeSteps
from kimi_launch.workers.startup.warm_up import warm_up_plans
from tests.support.golden import K3_SHAPES, ROOT
from tests.support.gpu.meta import META, meta_rank
from tests.support.gpu.triton_trace import recorded_launches
from tests.support.workers.engines import settings_for

RANK = 5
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
    },
}


def k3_settings(dspark=False, max_layers=5, **changes):
    """Five layers have every kind of block, and two residual snapshots. `max_layers=None` gives all 93."""
    limits = {"max_batch_size": 24, "max_num_tokens": 8192, "max_seq_len": 131072, "cuda_graph_batch_sizes": (3, 16)}
    limits["cuda_graph_prefill_tokens"] = (32, 384)
    settings = settings_for(K3_SHAPES, dtype="bfloat16", max_draft_len=5, max_layers=max_layers, **limits | changes)
    if max_layers:
        settings = replace(settings, model=replace(settings.model, attn_res_block_size=3))
    if dspark:
        drafter, layers = (
            read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes")),
            len(settings.model.layer_types),
        )
        settings = replace(
            settings,
            drafter=replace(
                drafter, num_hidden_layers=2, target_layer_ids=(1, layers - 1), target_num_hidden_layers=layers
            ),
        )
    return replace(settings, kernels=KernelPolicy(capability=(10, 0)))


def variants_of(work):
    """Triton's own keys for its cache of compiled kernels, and the keys by which a tuning file could add to them."""
    from tests.kernels.compile_k3 import variants

    def zeros(tensor):
        return torch.zeros_like(tensor, device="cpu")

    reads = patch.multiple(torch.Tensor, cpu=zeros, tolist=lambda tensor: zeros(tensor).numpy().tolist())
    with recorded_launches() as launches, trying({}) as tunable, reads, torch.inference_mode():
        work()
    return {f"{kernel.fn.__name__} {rest}" for kernel, *rest in variants(launches, 100)} | set(map(repr, tunable))


def unchecked_variants(settings):
    def warm_up():
        for plan in warm_up_plans(settings):
            runner.execute_model(plan)
        for graph in runner.graphs():
            graph.run()

    with meta_rank(settings, pages=64, rank=RANK) as (runner, _, _):
        compiled = variants_of(warm_up)
    with patch.multiple(
        dummy_rank,
        _fill_weights=lambda weights, ctx: None,
        _fill_with_noise=lambda pools, ctx: None,
    ):
        trial = ProbeSteps(
            ModelContext(
                settings,
                ParallelState(settings.parallel_config, RANK, META),
                load_kernels(settings.kernels.backends(), META),
            )
        )
    checked = variants_of(lambda: [trial.run(step) for step in trial.steps])
    prefills = [(len(each.token_ids), each.prefix_len) for step in trial.steps for each in step.plan.prefills]
    return {"compiled": len(compiled), "unchecked": sorted(compiled - checked), "largest_prefill": max(prefills)}


@pytest.mark.slow
def test_every_variant_of_the_warm_up_is_checked():
    """In a process of its own, since the interpreter takes other tiles."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.workers.startup.test_coverage", "5"]
    found = json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    for name in RECIPES:
        assert found[name]["compiled"] > 40
        assert found[name]["unchecked"] == []
        assert found[name]["largest_prefill"] == [8192, MLA_PREFILL_ROWS]


if __name__ == "__main__":
    layers = int(sys.argv[1]) if sys.argv[1:] else None
    found = {name: unchecked_variants(k3_settings(max_layers=layers, **recipe)) for name, recipe in RECIPES.items()}
    print(json.dumps(found, indent=1))
