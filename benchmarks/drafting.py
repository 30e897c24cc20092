"""Tokens a step, and the speed-up at batch 1, of both drafters on nano-k3.

A plain and a drafting engine run in this process and take each request in turn. The time is from a request's first
token to its last, and the figure is the median over the rounds.
"""

import random
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.progress import track

sys.path.append(str(Path(__file__).resolve().parents[1]))  # last, so that `kernels/` there shadows nothing

from common.harness import median_and_range, parser_for, positive
from common.one_rank import ready_rank
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.served import ServedModel, load_served_model
from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.messages import Request, SamplingParams
from training.data.conversations import generate
from training.data.words import Values

SA = "speculative_config={decoding_type: SA, max_draft_len: 7}"
UNPREDICTABLE_TOKENS = 512


def deployment_config(recipe: str, *overrides: str) -> DeploymentConfig:
    return prepare(require_feasible(read_recipe(recipe, ["tensor_parallel_size=1", *overrides]))[0])


def chat(body: dict[str, Any], model: ServedModel, sampling: SamplingParams) -> Request:
    prompt = model.prompt("messages").add(model.require_dialect().render(read_conversation(body)))
    return Request(id=0, prompt=prompt.token_ids, max_tokens=120, sampling=sampling, stop_ids=model.end_ids)


def workloads(model: ServedModel, count: int) -> Iterator[tuple[str, str, list[Request]]]:
    rng = random.Random(0)
    dialogues = [generate(rng, held_out=True) for _ in range(count)]
    bodies = [dialogue.request for dialogue in dialogues]
    yield "DSpark", "conversations, greedy", [chat(body, model, SamplingParams()) for body in bodies]
    warm = [chat(body, model, SamplingParams(temperature=1.0, seed=seed)) for seed, body in enumerate(bodies)]
    yield "DSpark", "conversations, temperature 1", warm
    others = [dialogue.request for dialogue in dialogues if dialogue.task != "repeat"]
    yield "DSpark", "those that repeat no text, greedy", [chat(body, model, SamplingParams()) for body in others]
    texts = [{"role": "user", "content": f"Repeat: {Values(rng, held_out=True).text(30)}"} for _ in range(count)]
    yield "SA", "repeated text", [chat({"messages": [text]}, model, SamplingParams()) for text in texts]
    # A strong penalty, of which no drafter knows, keeps the model off whatever it or they would say next.
    restless = SamplingParams(frequency_penalty=1000.0)
    for drafter in ("DSpark", "SA"):
        prompts = [rng.choices(range(len(model.vocabulary.ordinary)), k=1000) for _ in range(max(count // 20, 1))]
        requests = [Request(id=0, prompt=each, max_tokens=UNPREDICTABLE_TOKENS, sampling=restless) for each in prompts]
        yield drafter, "unpredictable text", requests


def decode(engine: EngineCore, request: Request) -> tuple[list[int], int, float]:
    """The tokens after the first, with their steps and seconds. The drafter's first run counts too."""
    engine.scheduler.add_request(request)
    plan = engine.scheduler.schedule()
    sampled = engine.runner.execute_model(plan)
    engine.scheduler.update_from_output(plan, sampled)
    token_ids, steps, began = [], 0, time.perf_counter()
    while engine.scheduler.has_requests:
        token_ids += [token for output in engine.step() for token in output.token_ids]
        steps += 1
    seconds = time.perf_counter() - began + sampled.drafter_s
    engine.step()  # one may have started past the stop token, and must end before the next request takes its slot
    return token_ids, steps, seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--count", type=positive, default=40, help="requests of each kind")
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    base = deployment_config("demo")
    plain = ready_rank(base.settings).engine()
    plans = {"DSpark": deployment_config("demo_dspark"), "SA": deployment_config("demo", SA)}
    model, lines = load_served_model(base.model_folder, base.settings, "nano-k3"), []
    for drafter, text, requests in track(list(workloads(model, arguments.count)), "measuring", transient=True):
        drafting, ratios, tokens, steps, plain_s = ready_rank(plans[drafter].settings).engine(), [], 0, 0, 0.0
        for turn in range(arguments.rounds):
            seconds = [0.0, 0.0]
            for request in (replace(each, cache_salt=f"{drafter} {text} {turn}") for each in requests):
                (expected, _, slow), (token_ids, taken, quick) = decode(plain, request), decode(drafting, request)
                if token_ids != expected:
                    sys.exit(f"{drafter} changed an answer on {text}")
                tokens, steps, seconds = tokens + len(token_ids), steps + taken, [seconds[0] + slow, seconds[1] + quick]
            ratios.append(seconds[0] / seconds[1])
            plain_s += seconds[0]
        speed_up = median_and_range(ratios)
        lines.append(f"| {drafter} | {text} | {tokens / steps:.2f} | {tokens / plain_s:.0f} | {speed_up} |")
    print(
        "| drafter | text | tokens a step | plain tokens a second | speed-up |\n|---|---|--:|--:|--:|", *lines, sep="\n"
    )


if __name__ == "__main__":
    main()
