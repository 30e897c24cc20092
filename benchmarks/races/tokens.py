"""This module races prefill and decode, in tokens a second, on fresh prompts and with no prefix cache."""

import random
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from common.harness import progress
from common.light_client import Stream, read_to_end
from common.model_181m import Workload
from races.rounds import Result, take_turns
from races.servers import LlamaCpp, Server, deployment

CONTEXT_TOKENS = 640

_NO_CACHE = "--no-cache-prompt --cache-ram 0 --ctx-checkpoints 0"
_LLAMA_CHOICES = ("--flash-attn on", "--flash-attn off")  # Which is faster depends on the model and the race.
_TRIALS = 2  # The first also warms a server up.


@contextmanager
def servers(checkpoint: Path, llama: LlamaCpp) -> Iterator[tuple[Server, dict[str, Server]]]:
    """Gives our server, and one of llama.cpp's for each choice of its options. Those take no time while idle."""
    with ExitStack() as stack:
        theirs = {
            each: stack.enter_context(llama.serve(CONTEXT_TOKENS, f"{_NO_CACHE} {each}")) for each in _LLAMA_CHOICES
        }
        yield stack.enter_context(deployment(checkpoint, CONTEXT_TOKENS, {"enable_block_reuse": False})), theirs


def race(workload: Workload, ours: Server, theirs: Mapping[str, Server], rounds: int) -> Result:
    """llama.cpp runs with the options that were its fastest in a trial."""

    def their_speed(options: str, seed: int) -> float:
        with ours.paused():
            return speed(theirs[options], workload, seed)

    progress(f"{workload.name}: warming up, and trying llama.cpp's options")
    speed(ours, workload, 0)
    trials = [(their_speed(options, 0), options) for _ in range(_TRIALS) for options in theirs]
    _, fastest = max(trials)
    entrants = partial(speed, ours, workload), partial(their_speed, fastest)
    return Result(workload.name, *take_turns(workload.name, *entrants, rounds), fastest)


def speed(server: Server, workload: Workload, seed: int) -> float:
    """Returns tokens a second.

    Prefill is the time from sending to the first token. Decode runs from when every stream has a token until the last
    has ended.
    """
    tokens, prompts = workload.new_tokens, workload.prompts(random.Random(seed))
    body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    streams = [Stream(server.address, "/v1/completions", body | {"prompt": each}, server.api_key) for each in prompts]
    began = time.perf_counter()
    for stream in streams:
        stream.send()
    read_to_end(streams)
    if any(stream.events()[-1]["usage"]["completion_tokens"] != tokens for stream in streams):
        raise RuntimeError(f"an answer did not have {tokens} tokens")
    times = [stream.event_times()[:-1] for stream in streams]  # The last event has only the usage.
    all_begun, ended = max(each[0] for each in times), max(each[-1] for each in times)
    if tokens == 1:
        return workload.batch * workload.prompt_tokens / (all_begun - began)
    earlier = sum(when <= all_begun for each in times for when in each)
    return (workload.batch * tokens - earlier) / (ended - all_begun)
