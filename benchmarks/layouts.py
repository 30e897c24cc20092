"""This simulates the layouts of 16 GPUs side by side, for the table in docs/layouts.md.

    .venv/bin/python -m benchmarks.layouts

Each TEP16 recipe gets its rival's cache settings, so that only the layout differs. Nothing is measured, so it needs no
GPU and no quiet machine. Exits 1 if a lone long prompt leaves a pipeline stage idle for too long.
"""

import argparse
import sys

from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.report import WorkloadReport
from kimi_launch.orchestrator.workloads.trace import Trace, TraceReplay, TraceRequest

AS_TEP16 = "tensor_parallel_size=16", "decode_context_parallel_size=16"
PAIRS = {
    "tep8_pp2_b200": (*AS_TEP16, "pipeline_parallel_size=1"),
    "tep8_pp2_h200": (*AS_TEP16, "pipeline_parallel_size=1"),
    "dp4_tp4_gb200": (*AS_TEP16, "enable_attention_dp=false", "attention_dp_size=null", "max_batch_size=128"),
}
LONG_PROMPT, MIN_BUSY = 100_000, 0.85
NUM_AGENTS, CROWD = 32, 128
COLUMNS = (
    "tokens/s, one user",
    "tokens/s, each of 16 users",
    f"tokens/s a GPU, {CROWD} users",
    f"a lone prompt of {LONG_PROMPT:,} tokens, s",
    "stages busy in it",
    "tokens/s, each agent",
    "its first token, s",
)


def users(inputs: PreflightInput, count: int, prompt: int = 1000, answer: int = 1000) -> WorkloadReport:
    """Each user sends a new prompt and takes an answer, again and again."""
    sizes = {"system_tokens": 0, "own_tokens": 0, "tool_tokens": prompt, "answer_tokens": answer}
    return simulate(
        inputs, Agents(count, **sizes, context_tokens=prompt + answer + 1, pause_s=0, sigma=0, duration_s=400)
    )


def crowd(recipe: str, overrides: tuple[str, ...], replicas: int) -> WorkloadReport:
    batch = f"max_batch_size={CROWD // replicas}"
    return users(require_feasible(read_recipe(recipe, [*overrides, batch]))[0], CROWD, 8192, 1024)


def lone_prompt(inputs: PreflightInput) -> WorkloadReport:
    blocks = list(range(-(-LONG_PROMPT // 512)))
    return simulate(inputs, TraceReplay(Trace("a lone prompt", [TraceRequest(0, LONG_PROMPT, 1, blocks, 0)])))


def main() -> int:
    argparse.ArgumentParser("python -m benchmarks.layouts", description=__doc__).parse_args()
    print(f"| GPU | layout | {' | '.join(COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}")
    least_busy = 1.0
    for recipe, as_tep16 in PAIRS.items():
        for overrides in (as_tep16, ()):
            inputs = require_feasible(read_recipe(recipe, overrides))[0]
            one, some = (users(inputs, count).figures for count in (1, 16))
            many = crowd(recipe, overrides, inputs.settings.parallel_config.dp_size).figures
            lone, agents = lone_prompt(inputs), simulate(inputs, Agents(NUM_AGENTS)).figures
            cells = [
                *(f"{figures.tokens_per_s_per_user['p50']:.1f}" for figures in (one, some)),
                f"{many.output_tokens_per_s_per_gpu:.1f}",
                f"{lone.figures.first_token_s['p50']:.1f}",
                ", ".join(f"{share:.0%}" for share in lone.stages_busy),
                f"{agents.tokens_per_s_per_user['p50']:.1f}",
                f"{agents.first_token_s['p50']:.2f}",
            ]
            layout = inputs.settings.parallel_config.name
            print(f"| {inputs.recipe.cluster.gpu} | {layout} | {' | '.join(cells)} |", flush=True)
            least_busy = min(least_busy, 1.0, *lone.stages_busy)
    return int(least_busy < MIN_BUSY)


if __name__ == "__main__":
    sys.exit(main())
