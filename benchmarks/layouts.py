"""Simulates the layouts of 16 GPUs side by side, for the table in docs/layouts.md.

    .venv/bin/python benchmarks/layouts.py

Each TEP16 recipe gets its rival's cache settings, so that only the layout differs. Nothing is measured, so it needs no
GPU and no quiet machine. Exits 1 if a lone long prompt leaves a pipeline stage idle for too long.
"""

import sys

from common.harness import parser_for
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
NUM_AGENTS = 32


def users(inputs: PreflightInput, count: int) -> WorkloadReport:
    """Each user sends 1,000 new tokens and takes 1,000, again and again."""
    sizes = {"system_tokens": 0, "own_tokens": 0, "tool_tokens": 1000, "answer_tokens": 1000, "context_tokens": 2001}
    return simulate(inputs, Agents(count, **sizes, pause_s=0, sigma=0, duration_s=240))


def lone_prompt(inputs: PreflightInput) -> WorkloadReport:
    blocks = list(range(-(-LONG_PROMPT // 512)))
    return simulate(inputs, TraceReplay(Trace("a lone prompt", [TraceRequest(0, LONG_PROMPT, 1, blocks, 0)])))


def main() -> int:
    parser_for(__doc__).parse_args()
    columns = (
        "1 user",
        "each of 16",
        "a GPU, 128 users",
        "long prompt, s",
        "stages busy",
        "each agent",
        "first token, s",
    )
    print(f"| GPU | layout | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    least_busy = 1.0
    for recipe, as_tep16 in PAIRS.items():
        for overrides in (as_tep16, ()):
            inputs = require_feasible(read_recipe(recipe, overrides))[0]
            one, some, many = (users(inputs, count).figures for count in (1, 16, 128))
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
