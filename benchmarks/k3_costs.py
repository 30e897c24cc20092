"""This prints the cost model's step times for Kimi K3, and simulates the runs that other engines have published.

    .venv/bin/python benchmarks/k3_costs.py

These are the simulated figures of docs/cost-model.md. Nothing is measured, so it needs no GPU and no quiet machine.
"""

from collections import Counter

from common.harness import parser_for
from kimi_launch.orchestrator.config.topology import gpu_name, ranks_per_node
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.profile import COEFFICIENTS, shipped_profile
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.workers.step import Prefill, SchedulerOutput, Verify

CONTEXT = 8000
DSPARK = "speculative_config={decoding_type: DSpark, speculative_model: Inferact/Kimi-K3-DSpark, max_draft_len: 7}"
TEP16, FP8 = ("tep16_gb200", "cluster.gpu=gb300"), "fp8_weights=true"
DCP8 = ("tep8_b300", "decode_context_parallel_size=8", "max_batch_size=64")
FOUR_AND_A_HALF = 0.825  # the acceptance at which 7 drafts give 4.5 tokens a step


def decodes(count: int, replicas: int = 1) -> list[SchedulerOutput]:
    slots, across = list(range(1, count + 1)), (count,) * replicas if replicas > 1 else ()
    positions = [CONTEXT] * count
    plan = SchedulerOutput(
        decode_slots=slots, decode_positions=positions, decode_token_ids=slots, num_tokens_across_dp=across
    )
    return [plan] * replicas


PREFILL = [SchedulerOutput(prefills=[Prefill(1, 0, [0] * 8192, True, [])])]
STEPS = {
    "TEP16, batch 1": (TEP16, decodes(1)),
    "with DSpark": ((*TEP16, DSPARK), [SchedulerOutput(verifies=[Verify(1, CONTEXT, [0] * 8)])]),
    "DEP16, 16 a rank": (("dep16_gb300",), decodes(16, replicas=16)),
    "TEP16, prefill of 8,192": (TEP16, PREFILL),
    "batch 1 on B200": (("tep16_b200",), decodes(1)),
    "on H200": (("tep16_h200",), decodes(1)),
}
# The recipe, the users, a prompt's and an answer's tokens, and the acceptance.
RUNS = [
    ((*TEP16, FP8), 4, 8192, 1024, None),
    *((("dep16_gb300", FP8), users, 8192, 1024, None) for users in (64, 256)),
    *(((*recipe, *drafts), 1, 8192, 1024, None) for drafts in ((), (DSPARK,)) for recipe in (("tep8_gb300",), TEP16)),
    *(((*TEP16, "max_batch_size=64"), users, 64, 1024, None) for users in (16, 64)),
    *((("tep8_b300",), users, 8192, 1024, None) for users in (1, 16)),
    *((("tep8_b300", DSPARK), users, 8192, 1024, FOUR_AND_A_HALF) for users in (1, 16)),
    (DCP8, 64, 8192, 1024, None),
    *((("tep16_h200",), users, 1000, 1000, None) for users in (1, 16)),
]
# These are the same model's figures for the engine of commit f905861, and the least gain that is wanted on each.
FIRST_MODELLED = {
    "tokens/s, one user": ((), 78.2, 1.7),
    "tokens/s, one user with DSpark": ((DSPARK,), 196.9, 1.7),
    "ms, prefill of 8,192": ((), 377.0, 1.35),
    "ms, prefill with fp8_activations": (("fp8_activations=true",), 377.0, 1.7),
}
# Each is tried alone, for one user.
OTHER_SETTINGS = [
    "kernels.all_reduce=symmetric-memory",
    "moe_config.split_projections=false",
    "moe_expert_parallel_size=1",
    FP8,
]


def inputs_of(recipe: tuple[str, ...]) -> PreflightInput:
    return require_feasible(read_recipe(recipe[0], recipe[1:]))[0]


def step_parts(recipe: tuple[str, ...], plans: list[SchedulerOutput], *, free_launches: bool = False) -> Counter[str]:
    inputs = inputs_of(recipe)
    profile = shipped_profile(gpu_name(inputs.recipe))
    if free_launches:
        profile = profile.with_fitted({name: 0.0 for name in COEFFICIENTS if name.endswith((".launch_s", ".peer_s"))})
    model = CostModel(inputs.settings, profile, ranks_per_node(inputs.recipe))
    return Counter(model.step(plans).parts) + Counter(model.draft([CONTEXT]).parts)


def closed_loop(
    recipe: tuple[str, ...], users: int = 1, prompt: int = 8192, answer: int = 1024, acceptance: float | None = None
) -> tuple[float, float]:
    """Returns the tokens a second for each GPU, and for the median user."""
    sizes = {"system_tokens": 0, "own_tokens": 0, "tool_tokens": prompt, "answer_tokens": answer}
    workload = Agents(users, **sizes, context_tokens=prompt + answer + 1, pause_s=0, sigma=0, duration_s=400)
    figures = simulate(inputs_of(recipe), workload, acceptance=acceptance).figures
    return figures.output_tokens_per_s_per_gpu, figures.tokens_per_s_per_user["p50"]


def print_steps() -> None:
    columns = [step_parts(recipe, plans) for recipe, plans in STEPS.values()]
    columns = [{**parts, "in all": parts.total()} for parts in columns]
    print(f"| simulated ms a step | {' | '.join(STEPS)} |\n|---|{'--:|' * len(STEPS)}")
    for part in columns[1]:
        print(f"| {part} | {' | '.join(f'{1e3 * column.get(part, 0):.2f}' for column in columns)} |")


def print_gains() -> None:
    print("\n| TEP16 on GB300s, simulated | first modelled | today | gain | target |\n|---|--:|--:|--:|--:|")
    for name, (overrides, first, target) in FIRST_MODELLED.items():
        if name.startswith("tokens/s"):
            gain = (today := closed_loop((*TEP16, *overrides))[1]) / first
        else:
            gain = first / (today := 1e3 * step_parts((*TEP16, *overrides), PREFILL).total())
        print(f"| {name} | {first} | {today:.1f} | {gain:.3f} | {target}{', missed' * (gain < target)} |", flush=True)
    print("\n| with | simulated ms a step | with DSpark |\n|---|--:|--:|")
    for setting in OTHER_SETTINGS:
        steps = (STEPS[name] for name in ("TEP16, batch 1", "with DSpark"))
        cells = (f"{1e3 * step_parts((*recipe, setting), plans).total():.2f}" for recipe, plans in steps)
        print(f"| `{setting}` | {' | '.join(cells)} |")


def print_fixed_times() -> None:
    whole, rest = (step_parts(*STEPS["TEP16, batch 1"], free_launches=free) for free in (False, True))
    print("\n| simulated ms at batch 1 | fixed for each launch | bytes and arithmetic |\n|---|--:|--:|")
    for part, seconds in whole.most_common():
        print(f"| {part} | {1e3 * (seconds - rest[part]):.2f} | {1e3 * rest[part]:.2f} |")


def print_runs() -> None:
    print("\n| recipe | in / out | users | simulated tokens/s a GPU | a user |\n|---|---|--:|--:|--:|")
    for recipe, users, prompt, answer, acceptance in RUNS:
        speeds = " | ".join(f"{speed:.1f}" for speed in closed_loop(recipe, users, prompt, answer, acceptance))
        print(
            f"| {' '.join(recipe).replace(DSPARK, 'DSpark')} | {prompt} / {answer} | {users} | {speeds} |", flush=True
        )


if __name__ == "__main__":
    parser_for(__doc__).parse_args()
    print_steps()
    print_gains()
    print_fixed_times()
    print_runs()
