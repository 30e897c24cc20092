"""This traces a decode step of Kimi K3 on `meta` tensors, for its launches, its collectives and the bytes it reads.

    .venv/bin/python benchmarks/decode_trace.py [--layout DEP16] [--batch 16] [--context 8000] [--symmetric-memory]

The step is a graph's, planned ahead, with Triton's MLA decode. Its collectives are NCCL's by default.
It needs no GPU and times nothing. Reading a value on the host would raise. Exits 1 if a TEP step misses its targets.
"""

import sys
from collections import Counter
from pathlib import Path

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.inventory import distinct_weights

sys.path.append(str(Path(__file__).resolve().parents[1]))  # last, so that `kernels/` there shadows nothing

from common.harness import parser_for
from tests.support.golden import K3_SHAPES
from tests.support.gpu.step_trace import trace_decode_step

LAYOUTS = {"TEP16": ParallelConfig(16, 16), "DEP16": ParallelConfig(16, 16, dp_size=16)}
MAX_LAUNCHES, MAX_COLLECTIVES = 20, 3  # a layer, on average
PART_NAMES = {
    "kda": "KDA weights",
    "mla": "MLA weights",
    "moe": "routers, latent projections, shared experts",
    "other": "LM head, dense block, norms",
}


def chosen_share(settings: EngineSettings, batch: int) -> float:
    """Returns the chance that some token of the step, on any replica, chooses a given expert under uniform routing."""
    moe = settings.model.moe
    return 1 - (1 - moe.num_experts_per_token / moe.num_experts) ** (batch * settings.parallel_config.dp_size)


def bytes_read(settings: EngineSettings, batch: int, context: int) -> Counter[str]:
    """Counts for the average rank, which reads everything once. Activations and the embedding's rows are left out."""
    read: Counter[str] = Counter()
    for weight, count in distinct_weights(settings.model):
        if weight.name != "embed" and weight.part != "vision":
            held = count * weight.held_bytes(settings.parallel_config, settings.dtype, settings.fp8_weights)
            share = chosen_share(settings, batch) if weight.experts else 1
            read[PART_NAMES.get(weight.part, weight.part)] += round(held * share)
    read["KDA state (written back too)"] = batch * unit_bytes(settings, "mamba")
    read["MLA cache"] = batch * context * unit_bytes(settings, "mla_attention") // settings.tokens_per_block
    return read


def print_counts(title: str, counts: Counter[str], layers: int) -> None:
    print(f"\n{title:<48}{'a step':>10}{'a layer':>10}")
    for name, count in [*counts.most_common(), ("total", counts.total())]:
        print(f"  {name:<46}{count:>10,}{count / layers:>10.2f}")


def print_bytes(settings: EngineSettings, batch: int, context: int, gpu: str) -> None:
    read, bandwidth = bytes_read(settings, batch, context), GPUS[gpu].bandwidth_tb_s
    print(f"\n{'bytes that a rank reads':<48}{'GB':>10}")
    for name, size in [*read.most_common(), ("total", read.total())]:
        print(f"  {name:<46}{size / 1e9:>10.3f}")
    held = len(settings.parallel_config.experts_of(0, settings.model.moe.num_experts))
    steps = bandwidth * 1e12 / read.total()
    print(f"\nexpected distinct experts a layer: {held * chosen_share(settings, batch):.2f} of the rank's {held}")
    print(
        f"computed bound at the {gpu}'s {bandwidth} TB/s: {steps:,.0f} tokens/s for each user, "
        f"{steps * batch * settings.parallel_config.dp_size:,.0f} in all"
    )


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="TEP16")
    parser.add_argument("--batch", type=int, default=1, help="sequences on each replica")
    parser.add_argument("--context", type=int, default=8000, help="tokens that each has cached")
    parser.add_argument("--gpu", choices=GPUS, default="b200")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--fp8-weights", action="store_true")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--symmetric-memory", action="store_true", help="for the small all-reduces")
    options = parser.parse_args()
    if options.batch < 1 or options.context < 0:
        parser.error(f"--batch must be at least 1 and --context at least 0, not {options.batch} and {options.context}")
    settings = EngineSettings(
        model=read_config(K3_SHAPES),
        checkpoint=None,
        parallel_config=LAYOUTS[options.layout],
        dtype="bfloat16",
        kernels=KernelPolicy("triton", capability=GPUS[options.gpu].capability),
        fp8_weights=options.fp8_weights,
        fp8_cache=options.fp8_cache,
        max_batch_size=options.batch,
        max_num_tokens=max(8192, options.batch),
        max_seq_len=options.context + 16,
        cuda_graph_batch_sizes=(options.batch,),
    )
    layers = len(settings.model.layer_types)
    print(f"Tracing {options.layout}: {layers} layers, batch {options.batch}, context {options.context:,}", flush=True)
    sampling = SamplingParams(temperature=options.temperature, top_p=options.top_p)
    trace = trace_decode_step(settings, options.batch, sampling, options.symmetric_memory)
    print_counts("launches", trace.launches, layers)
    print_counts("collectives", trace.collectives, layers)
    print("  bytes:", ", ".join(f"{name} {size:,}" for name, size in trace.collective_bytes.items()))
    launches, collectives = trace.launches.total() / layers, trace.collectives.total() / layers
    print(f"\nlaunches and collectives together: {launches + collectives:.2f} a layer")
    print_bytes(settings, options.batch, options.context, options.gpu)
    return int(settings.parallel_config.dp_size == 1 and (launches > MAX_LAUNCHES or collectives > MAX_COLLECTIVES))


if __name__ == "__main__":
    sys.exit(main())
