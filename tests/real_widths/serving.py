"""Serves the checkpoint as TEP2 through the real command, and asks it over HTTP."""

import random
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.orchestrator.cluster.machine import visible_gpus
from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from kimi_launch.workers.messages import Logprobs, Request, RequestOutput, SamplingParams
from tests.support.deployments.server import launched

RANKS = 2
MAX_SEQ_LEN = 128
PATIENCE_S = 7200  # the interpreter takes minutes where a GPU takes milliseconds
PROGRESS_S = 15
ALTERNATIVES = 5
TEXT_IDS = range(250)  # below every special token


def usable_gpu():
    """Returns the recipe's name for this machine's GPUs, or `cpu` if it has fewer than two of a known kind."""
    names = visible_gpus()
    words = set(re.findall(r"[a-z0-9]+", names[0].lower())) if len(names) >= RANKS else set()
    return next((kind for kind in GPUS if set(kind.split("-")) <= words), "cpu")


def greedy_requests(prompt_lengths, new_tokens):
    """Each asks for the log-probabilities of its prompt too, so every prefilled position is judged."""
    chance, sampling = random.Random(0), SamplingParams(logprobs=ALTERNATIVES)
    prompts = [chance.choices(TEXT_IDS, k=length) for length in prompt_lengths]
    return [
        Request(id=index, prompt=prompt, max_tokens=new_tokens, sampling=sampling, score_prompt=True)
        for index, prompt in enumerate(prompts)
    ]


def serve(folder, requests, *, gpu, dtype, step_tokens, self_check):
    """Returns each request's output. Raises `AssertionError` unless Triton's kernels made them all."""
    settings = {
        "model": folder.absolute(),
        "cluster.gpu": gpu,
        "tensor_parallel_size": RANKS,
        "dtype": dtype,
        "kernels.backend": "triton",
        "kernels.self_check": self_check,
        "max_batch_size": len(requests),
        "max_num_tokens": step_tokens,
        "max_seq_len": MAX_SEQ_LEN,
        "kv_cache_config.max_tokens": len(requests) * MAX_SEQ_LEN,
        "supervision.startup_timeout_s": PATIENCE_S,
        "supervision.step_timeout_s": PATIENCE_S,
        "supervision.max_restarts": 0,
    }
    with launched("mini", *(f"--set={key}={value}" for key, value in settings.items())) as server:
        _show_start(server)
        server.wait_ready()
        outputs = ask(server.client, folder, requests)
        require_triton(server.status())
        assert server.finish(signal.SIGTERM) == 0, server.logs()
    return outputs


def require_triton(status):
    assert status["layout"] == f"TEP{RANKS}", f"the layout is {status['layout']}"
    assert status["kernels"] == dict.fromkeys(OPERATORS, "triton"), f"the kernels are {status['kernels']}"
    assert not status["kernel_fallbacks"], f"kernels fell back: {status['kernel_fallbacks']}"


def _show_start(server):
    """Passes the launcher's own progress on, until it is ready or has ended."""
    shown = 0
    while not (server.run_dir / "endpoint.json").exists() and server.process.poll() is None:
        time.sleep(0.5)
        said = server.stderr
        print(said[shown:], end="", file=sys.stderr, flush=True)
        shown = len(said)


def ask(client, folder, requests):
    """Returns each request's output. The prompts go in one HTTP request, so that they share steps."""
    fields = {
        "prompt": [request.prompt for request in requests],
        "max_tokens": requests[0].max_tokens,
        "temperature": 0,
        "logprobs": ALTERNATIVES,
        "echo": True,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(client.post, "/v1/completions", json=fields, timeout=PATIENCE_S)
        while wait([asked], timeout=PROGRESS_S).not_done:
            steps = client.get("/status").json()["ranks"][0]["steps"]
            print(f"answering: {steps} steps done ({time.monotonic() - began:.0f} s)", file=sys.stderr)
    reply = asked.result()
    assert reply.status_code == 200, reply.text
    vocabulary = read_vocabulary(folder)
    ids = {vocabulary.label(token): token for token in range(len(vocabulary.ordinary) + len(vocabulary.special_ids))}
    return [_output(request, choice, ids) for request, choice in zip(requests, reply.json()["choices"], strict=True)]


def _output(request, choice, ids):
    """Turns a reply back into the engine's form, which the judge reads. A prompt's first token has no score."""
    columns, prompt_scores = choice["logprobs"], len(request.prompt) - 1
    scores = [
        Logprobs(chosen, [(ids[label], score) for label, score in top.items()][:ALTERNATIVES])
        for chosen, top in zip(columns["token_logprobs"][1:], columns["top_logprobs"][1:], strict=True)
    ]
    return RequestOutput(
        request.id, choice["token_ids"], scores[prompt_scores:], scores[:prompt_scores], choice["finish_reason"]
    )
