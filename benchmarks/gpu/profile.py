"""The simulator's coefficients are fitted to the saved results, so that it prices our own kernels on this card.

Only one GPU is timed, and not the library's products, so those and the collectives keep their shipped coefficients.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.roofline import gpu_of
from benchmarks.gpu.workload import DEPLOYMENTS, FULL, MINIATURE, Scale, rank_settings
from kimi_launch.orchestrator.simulator.cost.experts import experts_workspace
from kimi_launch.orchestrator.simulator.cost.fitting import Sample, fit
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.operators import MlaHeads, Span
from kimi_launch.orchestrator.simulator.cost.profile import Profile, shipped_profile, write_profile
from kimi_launch.orchestrator.simulator.cost.work import Work
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES
from kimi_launch.workers.startup.dummy_rank import few_layers
from kimi_launch.workers.step import SchedulerOutput

# Each operator's family and its launches. A saved row has the bytes and the FLOPs.
CALLS = {
    "experts": ("experts", 3),
    "fp8_linear": ("fp8_gemm", 1),
    "kda_decode": ("kda_decode", 1),
    "kda_verify": ("kda_verify", 1),
    "kda_prefill": ("kda_prefill", 3),
    "mla_decode": ("mla_decode", 2),
    "mla_prefill": ("mla_prefill", 3),
    "short_conv": ("elementwise", 2),
    **dict.fromkeys(("mla_store", "route", "gated_activation", "row_norm", "residual_mix"), ("elementwise", 1)),
}
SERVING_PEER = "flashinfer cute-dsl"  # where it is the faster, the engine decodes with it


def save_profile(results: Results, device: torch.device) -> str:
    """Writes profile.json beside the results, and returns a line that says so, or why not."""
    rehearsal, gpu = results.document["times_are_meaningless"], gpu_of(results.card.name)
    if not (rehearsal or gpu):
        return f"No profile: a recipe cannot name the {results.card.name}."
    scale = MINIATURE if rehearsal else FULL
    settings = {name: rank_settings(name, scale, device, drafting=False) for name in DEPLOYMENTS}
    samples = list(_samples(results.rows("kernels"), settings, scale))
    if not samples:
        return "No profile yet: it needs the stage `kernels`."
    families = sorted({family for family, _ in samples})
    profile = fit(shipped_profile(gpu.name if gpu else "cpu"), [sample for _, sample in samples], families)
    launch = _host_launch(results.rows("layers"), settings["TEP16"], profile, scale.batches[0])
    card = (
        "a CPU's rehearsal, whose times are meaningless"
        if rehearsal
        else f"our kernels' times on one {gpu and gpu.name}"
    )
    source = f"fitted to {card} ({', '.join([*families, *launch])}); the rest is as shipped"
    write_profile(profile.with_fitted(launch, source), file := results.file.with_name("profile.json"))
    return f"Profile: {file}, for `kimi-launch simulate --profile`"


def _samples(rows: dict[str, Row], settings: dict[str, EngineSettings], scale: Scale) -> Iterator[tuple[str, Sample]]:
    for name, row in rows.items():
        deployment, kind, size, operator = name.split()[:4]
        # A verification's row counts a run's cached rows once, which is not what FlashInfer's kernels read.
        if "error" in row or operator not in CALLS or (kind, operator) == ("verify", "mla_decode"):
            continue
        if settings[deployment].fp8_activations:  # its experts are another family
            continue
        family, launches = CALLS[operator]
        serial = {"kda_prefill": int(size), "kda_verify": scale.run_length}.get(operator, 0)
        work = [Work(operator, family, launches, row["bytes"], row["flops"], serial)]
        if operator == "experts":
            config = settings[deployment]
            hidden, width = config.model.expert_hidden_size, config.model.moe.moe_intermediate_size
            work.append(
                experts_workspace(row["flops"] / (6 * hidden * width), hidden, width, DTYPE_BYTES[config.dtype])
            )
        if operator == "mla_prefill":
            work = list(_mla_heads(settings[deployment]).prefill([Span(int(size), 0)]))
        peer = row["peers"].get(SERVING_PEER, {}) if operator == "mla_decode" else {}
        yield family, Sample(work, min(row["seconds"], peer.get("seconds", row["seconds"])))


def _mla_heads(settings: EngineSettings) -> MlaHeads:
    mla, value_bytes = settings.model.mla, DTYPE_BYTES[settings.dtype]
    heads = settings.parallel_config.own_heads(mla.num_attention_heads)
    return MlaHeads(heads, mla, value_bytes, 1 if settings.fp8_cache else value_bytes)


def _host_launch(rows: dict[str, Row], settings: EngineSettings, profile: Profile, batch: int) -> dict[str, float]:
    """The smallest eager step waits for the host, so its time is that of its launches."""
    seconds = rows.get(f"TEP16 decode {batch} eager", {}).get("seconds")
    if seconds is None or profile.gpu == "cpu":
        return {}
    ones = [1] * batch
    plan = SchedulerOutput(decode_slots=ones, decode_positions=ones, decode_token_ids=ones, eager=True)
    counts = CostModel(few_layers(replace(settings, symmetric_all_reduce=False)), profile, 1).step_counts([plan])
    return {"host.launch_s": seconds / sum(each.times * each.launches for each in counts if isinstance(each, Work))}
