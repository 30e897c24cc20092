"""This fits the shipped GPU profiles to published kernel timings, and reports the error on rows that it never saw.

    pip download --no-deps aiconfigurator-core==0.12.0 -d /tmp
    python benchmarks/fit_costs.py /tmp/aiconfigurator_core-0.12.0-*.whl [--write]

The tables are NVIDIA's, from ai-dynamo/aiconfigurator (Apache-2.0), and are read from the wheel with pyarrow. They time
other engines' kernels. Nothing here looks at a whole model's figures.
"""

import argparse
import io
import math
import random
import statistics
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.simulator.cost.experts import Experts
from kimi_launch.orchestrator.simulator.cost.fitting import Sample, fit, relative_errors
from kimi_launch.orchestrator.simulator.cost.operators import (
    KdaHeads,
    MlaHeads,
    Span,
    product,
    route,
)
from kimi_launch.orchestrator.simulator.cost.pricing import link_work
from kimi_launch.orchestrator.simulator.cost.profile import (
    COEFFICIENTS,
    SHIPPED,
    Coefficient,
    Profile,
    write_profile,
)
from kimi_launch.orchestrator.simulator.cost.rank import Held
from kimi_launch.orchestrator.simulator.cost.routing import ExpertLoad
from kimi_launch.orchestrator.simulator.cost.work import Collective, Work
from kimi_launch.workers.spec.memory.sizing import SYMMETRIC_BUFFER_BYTES
from kimi_launch.workers.spec.model_config import read_config

TARGET, FOLDS = 0.15, 4
BF16 = 2  # bytes
K3 = read_config(Path(__file__).parents[1] / "recipes" / "models" / "kimi-k3-shapes")
Row = dict[str, Any]


class System(NamedTuple):
    folder: str
    host_link_gb_s: float
    network_gb_s: float  # for each GPU, from the package's `systems/*.yaml`


SYSTEMS = {
    "h100": System("h100_sxm", 64, 50),
    "h200": System("h200_sxm", 64, 50),
    "b200": System("b200_sxm", 64, 100),
    "gb200": System("gb200", 225, 100),
    "b300": System("b300_sxm", 128, 100),
    "gb300": System("gb300", 225, 100),
    "rtx-pro-6000": System("rtx_pro_6000_server", 64, 50),
}
# B300's table lacks MXFP4 experts on BF16 activations. B200 has its bandwidth and its BF16 rate.
# GB200's has no all-reduce beyond a node, and GB300 has its links.
BORROWED = {("b300", "experts"): "b200", ("gb200", "one_shot_all_reduce"): "gb300"}

ASSUMED = {
    "elementwise.launch_s": 3e-6,
    "network.launch_s": 50e-6,
    "host_link.launch_s": 10e-6,
    "host.launch_s": 20e-6,
    "host.prepare_s": 100e-6,
    "host.step_s": 50e-6,
    "host.sequence_s": 2e-6,
    "host.token_s": 0.2e-6,
    "host.exchange_s": 50e-6,
    "server.request_s": 3e-3,
    "server.token_s": 1e-6,
}
ELEMENTWISE_BANDWIDTH = 0.8  # of the published peak; assumed
FIRST_GUESS = {"launch_s": 5e-6, "bytes_per_s": 2e12, "flops_per_s": 2e14, "serial_s": 1e-7, "peer_s": 1e-6}


def starting_profile(gpu: str) -> Profile:
    system = SYSTEMS[gpu]
    assumed = ASSUMED | {"elementwise.bytes_per_s": ELEMENTWISE_BANDWIDTH * GPUS[gpu].bandwidth_tb_s * 1e12}
    values = {name: assumed.get(name) or FIRST_GUESS[name.partition(".")[2]] for name in COEFFICIENTS}
    coefficients = {name: Coefficient(value, "assumed") for name, value in values.items()}
    coefficients["host_link.bytes_per_s"] = Coefficient(system.host_link_gb_s * 1e9, "published")
    coefficients["network.bytes_per_s"] = Coefficient(system.network_gb_s * 1e9, "published")
    source = f"fitted to published times of other engines' kernels on {gpu}; network and host times are assumed"
    return Profile(gpu, source, coefficients)


def gemm(row: Row) -> list[Work]:
    """Keeps the sizes that a rank of K3 can meet."""
    if row["m"] > 16384 or not 128 <= min(row["n"], row["k"]) <= 16384:
        return []
    return [product(row["m"], Held.matrix(row["n"], row["k"], BF16), BF16)]


def experts(row: Row) -> list[Work]:
    """A row times one rank, with its routing. Balanced routing gives each pair another expert while any is left."""
    tokens, top_k, hidden, groups = (row[name] for name in ("num_tokens", "topk", "hidden_size", "moe_ep_size"))
    if groups * row["moe_tp_size"] > 64:
        return []
    width, pairs = row["inter_size"] // row["moe_tp_size"], math.ceil(tokens * top_k / groups)
    load = ExpertLoad(min(pairs, row["num_experts"] // groups), pairs, min(pairs, tokens))
    layer = Experts(hidden, width, 3 * hidden * width * 17 // 32, top_k, BF16, groups)
    grouped, _, workspace = layer.call(tokens, load, sorts=False)
    return [route(tokens, row["num_experts"], top_k), grouped, workspace]


def experts_fp8(row: Row) -> list[Work]:
    return [work._replace(family="experts_fp8") if work.family == "experts" else work for work in experts(row)]


def kda(row: Row) -> list[Work]:
    heads = KdaHeads(row["num_v_heads"], row["head_v_dim"], row["d_conv"], BF16)
    sequences, length = row["batch_size"], row["seq_len"]
    if row["phase"] == "context":
        return [heads.prefill([Span(length, 0)] * sequences)]
    return [
        heads.verify(sequences * length, sequences, length) if row["phase"] == "verify" else heads.decode(sequences)
    ]


def mla(row: Row) -> list[Work]:
    heads, sequences = MlaHeads(row["num_heads"], K3.mla, BF16, BF16), row["batch_size"]
    if row["num_heads"] < 4:
        return []
    if row["op_name"] == "mla_context":
        return [heads.attention([Span(row["isl"], 0)] * sequences)]
    return [heads.decode(sequences, sequences * (row["step"] + 1))]


def collective(kind: Any) -> Callable[[Row], list[Work]]:
    def count(row: Row) -> list[Work]:
        size = row["message_size"] * BF16  # the tables give it in elements
        too_large = kind in ("symmetric_all_reduce", "one_shot_all_reduce") and size > SYMMETRIC_BUFFER_BYTES
        # In a rack, TensorRT-LLM runs the kernel that FlashInfer has only from 8 ranks on.
        other_kernel = row["kernel_source"] == "TRTLLM" and "GB300" in row["device"]
        return [] if too_large or other_kernel else [link_work(Collective(kind, row["num_gpus"], size))]

    return count


class Table(NamedTuple):
    file: str
    where: dict[str, Any]  # a column's value, or a set of them
    count: Callable[[Row], list[Work]]  # nothing for a row that is left out


_KDA, _NCCL = "kda/sglang/0.5.16/kda", "comm/nccl/2.29.2/nccl"
_VERIFY = {"fused_kda_decode_mtp_dspark", "fused_sigmoid_gating_delta_rule_update"}
_K3_EXPERTS = {"num_experts": K3.moe.num_experts, "moe_dtype": "w4a16_mxfp4", "distribution": "balanced"}
TABLES = {
    "gemm": Table("gemm/vllm/0.24.0/gemm", {"gemm_dtype": "bfloat16"}, gemm),
    "experts": Table("moe/sglang/0.5.14/moe", _K3_EXPERTS, experts),
    "experts_fp8": Table("moe/sglang/0.5.14/moe", _K3_EXPERTS | {"moe_dtype": "w4a8_mxfp4_mxfp8"}, experts_fp8),
    "kda_decode": Table(_KDA, {"kernel_source": {"kda_fused_decode", "fused_recurrent_kda_packed_decode"}}, kda),
    "kda_verify": Table(_KDA, {"kernel_source": _VERIFY}, kda),
    "kda_prefill": Table(_KDA, {"kernel_source": "chunk_kda"}, kda),
    "mla_decode": Table("mla/sglang/0.5.14/generation_mla", {"kv_cache_dtype": "bfloat16"}, mla),
    "mla_prefill": Table("mla/sglang/0.5.14/context_mla", {"kv_cache_dtype": "bfloat16"}, mla),
    "symmetric_all_reduce": Table(
        "comm/vllm/0.24.0/custom_allreduce", {"backend": "vllm_graph"}, collective("symmetric_all_reduce")
    ),
    "one_shot_all_reduce": Table(
        "comm/trtllm/1.3.0rc20/custom_allreduce", {"op_name": "all_reduce"}, collective("one_shot_all_reduce")
    ),
    "all_reduce": Table(_NCCL, {"op_name": "all_reduce", "nccl_dtype": "half"}, collective("all_reduce")),
    "all_gather": Table(_NCCL, {"op_name": "all_gather", "nccl_dtype": "half"}, collective("all_gather")),
    "all_to_all": Table(_NCCL, {"op_name": "alltoall", "nccl_dtype": "half"}, collective("all_to_all")),
}


def samples_of(wheel: zipfile.ZipFile, gpu: str, family: str) -> Iterator[Sample]:
    table, folder = TABLES[family], SYSTEMS[BORROWED.get((gpu, family), gpu)].folder
    data = wheel.read(f"aiconfigurator_core/systems/data/{folder}/{table.file}_perf.parquet")
    filters = [(column, "in" if isinstance(value, set) else "=", value) for column, value in table.where.items()]
    for row in pyarrow.parquet.read_table(io.BytesIO(data), filters=filters).to_pylist():
        if work := table.count(row):
            yield Sample(work, row["latency"] / 1e3)


def held_out_errors(start: Profile, samples: list[Sample], family: str) -> list[float]:
    """Prices each row by a fit to the other folds. Tables repeat some shapes, and a shape's rows stay together."""
    shapes = sorted({tuple(sample.work) for sample in samples})
    random.Random(0).shuffle(shapes)
    folds = {shape: index % FOLDS for index, shape in enumerate(shapes)}
    errors = []
    for fold in range(FOLDS):
        fitted = fit(start, [sample for sample in samples if folds[tuple(sample.work)] != fold], [family])
        errors += relative_errors(fitted, [sample for sample in samples if folds[tuple(sample.work)] == fold])
    return errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the shipped profiles")
    arguments = parser.parse_args()
    profiles, missed = {gpu: starting_profile(gpu) for gpu in GPUS}, []
    print("Median (p90) error in % on held-out rows\n")
    print(f"| table | rows | {' | '.join(GPUS)} |\n|---|--:|{'--:|' * len(GPUS)}")
    with zipfile.ZipFile(arguments.wheel) as wheel:
        for family in TABLES:
            cells, sizes = [], []
            for gpu in GPUS:
                samples = list(samples_of(wheel, gpu, family))
                if not samples:  # Only Blackwell's tables have MXFP8 activations.
                    profiles[gpu] = profiles[gpu].with_stand_ins([family])
                    cells.append("")
                    continue
                errors = held_out_errors(profiles[gpu], samples, family)
                profiles[gpu] = fit(profiles[gpu], samples, [family])
                median, p90 = statistics.median(errors), statistics.quantiles(errors, n=10, method="inclusive")[-1]
                cells.append(f"{100 * median:.0f} ({100 * p90:.0f})")
                sizes.append(len(errors))
                missed += [f"{family} on {gpu}"] * (median >= TARGET)
            rows = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
            print(f"| `{family}` | {rows} | {' | '.join(cells)} |", flush=True)
    print(f"\nTarget: every median under {TARGET:.0%}. {'Missed by ' + ', '.join(missed) if missed else 'Met'}.")
    for gpu, profile in profiles.items() if arguments.write else ():
        # No table has FP8 weights on BF16 activations.
        write_profile(profile.with_stand_ins(["fp8_gemm"]), SHIPPED / f"{gpu}.json")
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
