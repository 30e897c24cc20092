"""This measures both drafters on nano-k3: their tokens a step, and their speed-up at batch 1.

A plain and a drafting engine run in this process, and take turns of a few tokens, since a machine's speed drifts. The
time is from a request's first token to its last, and the figure is the median over the rounds.
"""

import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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
TURN_TOKENS = 32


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


@dataclass
class Answer:
    """An answer has the tokens after the first, with their steps and seconds. The drafter's first run counts too."""

    seconds: float
    steps: int = 0
    token_ids: list[int] = field(default_factory=list)


def prefill(engine: EngineCore, request: Request) -> Answer:
    engine.scheduler.add_request(request)
    plan = engine.scheduler.schedule()
    sampled = engine.runner.execute_model(plan)
    engine.scheduler.update_from_output(plan, sampled)
    return Answer(sampled.drafter_s)


def decode_in_turns(engines: list[EngineCore], request: Request) -> list[Answer]:
    answers = [prefill(engine, request) for engine in engines]
    for length in range(TURN_TOKENS, request.max_tokens + TURN_TOKENS, TURN_TOKENS):
        for engine, answer in zip(engines, answers, strict=True):
            began = time.perf_counter()
            while engine.scheduler.has_requests and len(answer.token_ids) < length:
                answer.token_ids += [token for output in engine.step() for token in output.token_ids]
                answer.steps += 1
            answer.seconds += time.perf_counter() - began
    for engine in engines:
        engine.step()  # One may have started past the stop token, and must end before the next request takes its slot.
    return answers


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
                slow, quick = decode_in_turns([plain, drafting], request)
                if quick.token_ids != slow.token_ids:
                    sys.exit(f"{drafter} changed an answer on {text}")
                tokens, steps = tokens + len(quick.token_ids), steps + quick.steps
                seconds = [seconds[0] + slow.seconds, seconds[1] + quick.seconds]
            ratios.append(seconds[0] / seconds[1])
            plain_s += seconds[0]
        speed_up = median_and_range(ratios)
        lines.append(f"| {drafter} | {text} | {tokens / steps:.2f} | {tokens / plain_s:.0f} | {speed_up} |")
    print(
        "| drafter | text | tokens a step | plain tokens a second | speed-up |\n|---|---|--:|--:|--:|", *lines, sep="\n"
    )


if __name__ == "__main__":
    main()
