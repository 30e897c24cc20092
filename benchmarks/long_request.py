"""This sends a long chat with five images over HTTP: cold, and then three times as it is restored from the host.

    tests/support/isolated.sh .venv/bin/python benchmarks/long_request.py

nano-k3 and its DSpark drafter (K = 7) run on two CPU ranks with DCP, an FP8 cache and a host tier. The toy never
saw so long a prompt, so its answer need make no sense. Exits 1 if a check fails.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

sys.path.append(str(Path(__file__).resolve().parents[1]))  # last, so that `kernels/` there shadows nothing

from common.harness import parser_for, progress
from tests.support.chats import gathered
from tests.support.deployments.server import Launch, served
from tests.support.images import data_url, encoded

IMAGES, IMAGE_SIDE = 5, 448
ANSWER_TOKENS = 48
PAGE_TOKENS = 64
STEP_TOKENS = 2048
OTHER_TOKENS = 512  # of each prompt that does the evicting: short, since attention is quadratic
RESTORES = 3
MARKER = "<|"  # begins every control token
WORDS = (" the", " is", " and", " of", " in", " a", " to", " my")  # one token each


@dataclass
class Reply:
    status: int = 0
    first_token_s: float = float("nan")
    done: bool = False  # `[DONE]` came last
    finish_reasons: list[str] = field(default_factory=list)
    deltas: list[dict[str, Any]] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    from_host: int = 0
    errors: list[str] = field(default_factory=list)

    def take(self, chunk: dict[str, Any]) -> None:
        if "error" in chunk:
            self.errors.append(json.dumps(chunk["error"]))
        self.prompt_tokens += len(chunk.get("prompt_token_ids", ()))  # usage leaves out the tag that opens the answer
        if usage := chunk.get("usage"):
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        for choice in chunk.get("choices", ()):
            self.deltas.append(choice["delta"])
            self.token_ids += choice.get("token_ids") or []
            self.finish_reasons += [choice["finish_reason"]] if choice.get("finish_reason") else []


def chat(words: int, seed: int) -> dict[str, Any]:
    """Each image is followed by a fifth of the words."""
    rng, content = random.Random(seed), list[dict[str, Any]]()
    for index in range(IMAGES):
        picture = Image.frombytes("RGB", (IMAGE_SIDE, IMAGE_SIDE), rng.randbytes(3 * IMAGE_SIDE**2))
        content.append({"type": "image_url", "image_url": {"url": data_url(encoded(picture))}})
        content.append({"type": "text", "text": "".join(rng.choices(WORDS, k=(words + index) // IMAGES))})
    content.append({"type": "text", "text": "\nRepeat: the river is cold"})
    return {
        "messages": [{"role": "user", "content": content}],
        "cache_salt": f"chat {seed}",  # so that neither the probe nor the launcher's first exchange serves it
        "temperature": 0,
        "max_tokens": ANSWER_TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
        "return_token_ids": True,
    }


def stream(server: Launch, body: dict[str, Any]) -> Reply:
    reply, began = Reply(), time.perf_counter()
    with server.client.stream("POST", "/v1/chat/completions", json=body, timeout=None) as response:
        reply.status = response.status_code
        if reply.status != 200:
            reply.errors.append(response.read().decode())
            return reply
        for data in (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")):
            reply.done, had_tokens = data == "[DONE]", bool(reply.token_ids)
            if not reply.done:
                reply.take(json.loads(data))
            if reply.token_ids and not had_tokens:
                reply.first_token_s = time.perf_counter() - began
    return reply


def ask(server: Launch, body: dict[str, Any], name: str, steps: int) -> Reply:
    before, pool = server.status(), ThreadPoolExecutor(1)
    answer = pool.submit(stream, server, body)
    pool.shutdown(wait=False)  # an interrupt must reach the server's shutdown, which is what ends the stream
    while not wait([answer], timeout=5).done:
        progress(f"{name}: step {server.status()['ranks'][0]['steps'] - before['ranks'][0]['steps']} of about {steps}")
    progress("")
    reply = answer.result()
    reply.from_host = server.status()["cache"]["host"]["hit_tokens"] - before["cache"]["host"]["hit_tokens"]
    return reply


def evict(server: Launch, name: str) -> None:
    """More than the device holds. The prompts are the same each time, so later rounds only copy them from the host."""
    count = server.status()["ranks"][0]["cache_tokens"] * 21 // 20 // OTHER_TOKENS + 2
    for index in range(count):
        progress(f"{name}: evicting, prompt {index + 1} of {count}")
        prompt = random.Random(index).choices(range(256), k=OTHER_TOKENS + 1)
        server.client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}).raise_for_status()


def faults(reply: Reply, cold: Reply, tokens: int) -> Iterator[str]:
    yield from reply.errors
    checks = {
        f"the status is {reply.status}": reply.status == 200,
        "the stream did not end properly": reply.done and reply.finish_reasons in (["stop"], ["length"]),
        "no token came": bool(reply.token_ids),
        f"the prompt has {reply.prompt_tokens:,} tokens": reply.prompt_tokens == tokens,
        "a marker leaked": MARKER not in str(gathered(reply.deltas)),
        "the tokens are not the cold ones": reply.token_ids == cold.token_ids,
        "the text is not the cold one": gathered(reply.deltas) == gathered(cold.deltas),
    }
    if reply is cold:
        checks["it was not cold"] = not reply.cached_tokens
    else:
        checks["more than a page was recomputed"] = tokens - reply.cached_tokens <= PAGE_TOKENS
        checks["the hit did not come from the host"] = reply.from_host == reply.cached_tokens
    yield from (fault for fault, passed in checks.items() if not passed)


def measure(server: Launch, tokens: int) -> bool:
    overhead = stream(server, chat(IMAGES, seed=1) | {"max_tokens": 1}).prompt_tokens - IMAGES
    if tokens < overhead + IMAGES:
        print(f"--tokens must be at least {overhead + IMAGES}", file=sys.stderr)
        return False
    body, replies, passed = chat(tokens - overhead, seed=0), list[Reply](), True
    print(
        "| request | first token, s | from the host | computed | answer's tokens | checks |\n|---|--:|--:|--:|--:|---|"
    )
    for turn in range(1 + RESTORES):
        name = f"restore {turn}" if turn else "cold"
        if turn:
            evict(server, name)
        replies.append(reply := ask(server, body, name, steps=1 if turn else -(-tokens // STEP_TOKENS)))
        found = list(faults(reply, replies[0], tokens))
        counts = reply.from_host, reply.prompt_tokens - reply.cached_tokens, len(reply.token_ids)
        cells = name, f"{reply.first_token_s:.3f}", *(f"{count:,}" for count in counts), "; ".join(found) or "passed"
        print(f"| {' | '.join(cells)} |", flush=True)
        passed &= not found
    cold_s, restored_s = replies[0].first_token_s, statistics.median(reply.first_token_s for reply in replies[1:])
    print(f"\n{tokens:,} tokens: the first came after {cold_s:.2f} s cold and {restored_s:.3f} s restored (median).")
    print("{accepted_tokens} of {drafted_tokens} drafts were accepted.".format(**server.status()["speculation"]))
    return passed


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=134_219, help="of the prompt, the images' included")
    tokens = parser.parse_args().tokens
    longest = max(tokens, 2048) + ANSWER_TOKENS
    overrides = {
        "decode_context_parallel_size": 2,
        "max_seq_len": longest,
        "max_num_tokens": STEP_TOKENS,
        "speculative_config.backoff": "false",
        "kv_cache_config.dtype": "fp8",
        "kv_cache_config.tokens_per_block": PAGE_TOKENS,
        "kv_cache_config.max_tokens": longest + 2 * PAGE_TOKENS,
        "kv_cache_config.host_cache_size": "256MiB",
    }
    progress("starting the server")
    with served("demo_dspark", *(f"{key}={value}" for key, value in overrides.items())) as server:
        progress("")
        return 0 if measure(server, tokens) else 1


if __name__ == "__main__":
    sys.exit(main())
