"""This check runs a TEP16 rank of the real Kimi K3, with random weights and no peers. A CPU gets a miniature."""

import gc
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.synchronize import Semaphore

import torch

from benchmarks.gpu.serve.processes import Finding
from benchmarks.gpu.serve.ranks import launch_policy, start
from benchmarks.gpu.workload import FULL, MINIATURE, Scale, Step, Workload, rank_settings
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from kimi_launch.workers.runner.cuda_graphs import capturer_for
from kimi_launch.workers.spec.memory.activations import graph_bytes, step_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes, pool_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from kimi_launch.workers.startup.dummy_rank import fake_parallel_state, few_layers
from kimi_launch.workers.startup.stopwatch import Stopwatch
from kimi_launch.workers.step import NOT_FINITE
from kimi_launch.workers.worker import Worker

DEPLOYMENT = "TEP16"
SERVING = FULL._replace(batches=(1, 16, 64))
SPARE_BYTES = 4 * 2**30  # for the allocator's rounding, the random values in transit and the kernels' code
REHEARSED_LAYERS = 5


def _scale(device: torch.device) -> Scale:
    return SERVING if device.type == "cuda" else MINIATURE


def check_start(device: torch.device) -> Iterator[Finding]:
    """Starts a rank with a layer of each kind as a launch would, so the self-check meets K3's real shapes."""
    settings = few_layers(rank_settings(DEPLOYMENT, _scale(device), device, drafting=False))
    longest = 2 * MLA_PREFILL_ROWS  # so that a past takes more than one round
    settings = replace(settings, kernels=launch_policy(device), max_seq_len=longest, kv_cache_max_tokens=longest)
    rank = Worker(settings, 0, device)
    rank.parallel_state = fake_parallel_state(settings.parallel_config, 0, device)
    yield from start(rank)


def time_steps(device: torch.device, alone: Semaphore) -> Iterator[Finding]:
    """Compiles beside the other checks, and takes the GPU's memory once `alone` says that they have ended."""
    scale = _scale(device)
    _compile(Workload(DEPLOYMENT, device, drafting=False, scale=scale))
    gc.collect()
    yield Finding("compiled its kernels; it waits for the other checks")
    alone.acquire()

    whole, stopwatch = rank_settings(DEPLOYMENT, scale, device, drafting=False), Stopwatch(device)
    layers, all_layers = REHEARSED_LAYERS, len(whole.model.layer_types)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        layers = layers_that_fit(whole, torch.cuda.mem_get_info(device)[0])
    workload = Workload(DEPLOYMENT, device, drafting=False, scale=scale, layers=layers)
    weights = workload.dummy_rank.weights
    for name, tensor in weights.tensors.items():
        if name.endswith("router_bias"):  # a trained one evens out the experts' load, and a random one skews it
            tensor.zero_()
    _record_graphs(workload)
    yield Finding(
        f"{layers} of {all_layers} layers fit, with {weights.nbytes / 1e9:.1f} GB of weights; no collective runs",
        figures={"layers": layers, "all_layers": all_layers, "weights_bytes": weights.nbytes},
    )
    for step in workload.steps():
        yield _time(workload, step, stopwatch, all_layers)


def layers_that_fit(settings: EngineSettings, free_bytes: int) -> int:
    """Returns how many of the first layers fit, with a full batch's caches and room for the largest step."""
    sizes = PoolSizes(settings.max_batch_size * settings.pages_for(settings.max_seq_len))
    for layers in range(len(settings.model.layer_types), 0, -1):
        cut = replace(settings, model=settings.model.first_layers(layers))
        held = rank_weights_bytes(cut.model, cut.parallel_config, cut.dtype) + pool_bytes(cut, sizes)
        if held + step_bytes(cut, cut.max_num_tokens) + graph_bytes(cut) + SPARE_BYTES <= free_bytes:
            return layers
    raise MemoryError(f"not one layer fits in the {free_bytes / 1e9:.1f} GB that are free; is the GPU in use?")


def _compile(workload: Workload) -> None:
    for step in workload.steps():
        workload.dummy_rank.runner.execute_model(workload.first_plan(step))
    _record_graphs(workload)
    workload.close()


@torch.inference_mode()
def _record_graphs(workload: Workload) -> None:
    """A whole warm-up would compile many variants that are not timed."""
    if recorder := capturer_for(workload.dummy_rank.ctx.parallel_state.device):
        for graph in workload.dummy_rank.runner.graphs():
            graph.capture(recorder)


def _time(workload: Workload, step: Step, stopwatch: Stopwatch, all_layers: int) -> Finding:
    runner, layers, decoding = (
        workload.dummy_rank.runner,
        len(workload.settings.model.layer_types),
        step.kind == "decode",
    )
    runner.execute_model(workload.first_plan(step))
    plan = workload.plan(step, eager=not decoding)
    seconds = stopwatch.wall_seconds(partial(runner.execute_model, plan))
    if NOT_FINITE in runner.execute_model(plan).token_ids:
        return Finding(f"{step} gave logits that are not finite", "failed")
    figures = {"measured_s": seconds}
    text = f"{step} {'in a graph' if decoding else 'eager'}: {seconds * 1e3:.2f} ms measured with {layers} layers"
    if layers < all_layers:
        figures["extrapolated_s"] = seconds * all_layers / layers
        text += f", {figures['extrapolated_s'] * 1e3:.2f} ms extrapolated in proportion to {all_layers}"
    if decoding:
        figures["experts_read"] = _experts_read(workload, step)
        text += f"; a layer read {figures['experts_read']:.1f} experts"
    return Finding(text, figures={str(step): figures})


def _experts_read(workload: Workload, step: Step) -> float:
    """Returns the mean over the layers. A decode's time depends on it, and random weights route in their own way."""
    calls = [call.arguments for call in workload.calls(step) if call.operator == "experts"]
    held = set(workload.settings.parallel_config.experts_of(0, workload.settings.model.moe.num_experts))
    return statistics.mean(len(held.intersection(call["expert_ids"].flatten().tolist())) for call in calls)
