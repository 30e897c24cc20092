"""These checks ask for mini-k3's golden answers, in FP32, from one rank or from two that share the GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from benchmarks.gpu.results import Row
from benchmarks.gpu.serve.processes import Finding
from benchmarks.gpu.serve.ranks import ScriptedChannel, connected_rank, launch_policy, serve
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Worker
from tests.support.golden import LOGIT_TOLERANCE, MODELS, text_cases

MODEL = "mini-k3"
# Ranks that share a GPU wait for each other's time slices in every collective, so they get few steps.
PAIR_CASES = ("len1", "len17", "len65", "len200")
INTERPRETED_CASE, INTERPRETED_TOKENS = "len3", 2


def golden_settings(layout: ParallelConfig, device: torch.device) -> EngineSettings:
    """Steps are small, since each doubling of them brings more variants to compile."""
    return EngineSettings(
        model=read_config(MODELS[MODEL]),
        checkpoint=MODELS[MODEL],
        parallel_config=layout,
        dtype="float32",
        kernels=launch_policy(device),
        symmetric_all_reduce=False,  # it needs a GPU for each rank
        max_batch_size=4,
        max_num_tokens=128,
        max_seq_len=1024,
        kv_cache_max_tokens=2048,
        cuda_graph_batch_sizes=(1, 4),
    )


def check_one_rank(device: torch.device) -> Iterator[Finding]:
    """A rehearsal interprets the kernels, at seconds a step, so it asks for the start of one answer."""
    settings, cases = golden_settings(ParallelConfig(1, 1), device), list(text_cases(MODEL).values())
    if device.type == "cpu":
        settings = replace(settings, kernels=KernelPolicy("triton"), self_check=False)
        case = text_cases(MODEL)[INTERPRETED_CASE]
        cases = [case | {key: case[key][:INTERPRETED_TOKENS] for key in ("greedy", "logprobs")}]
    channel = yield from serve(Worker(settings, 0, device), [requests_for(cases)])
    yield from judge(cases, channel)


def check_pair(layout: ParallelConfig, index: int, device: torch.device, port: int) -> Iterator[Finding]:
    """Runs on each of two ranks. Under DEP they get prompts of different lengths, so their steps differ."""
    rank = connected_rank(golden_settings(layout, device), index, device, port)
    cases = [text_cases(MODEL)[name] for name in PAIR_CASES[index :: layout.dp_size]]
    channel = yield from serve(rank, [requests_for(cases)])
    if layout.is_leader(index):
        yield from judge(cases, channel)


def requests_for(cases: Sequence[Row]) -> list[Request]:
    return [
        Request(id=number, prompt=case["prompt"], max_tokens=len(case["greedy"]), sampling=SamplingParams(logprobs=0))
        for number, case in enumerate(cases)
    ]


def judge(cases: Sequence[Row], channel: ScriptedChannel) -> Iterator[Finding]:
    errors = {}
    for number, case in enumerate(cases):
        if (token_ids := channel.token_ids[number]) != case["greedy"]:
            yield Finding(f"{case['name']} gave {token_ids}, not {case['greedy']}", "failed")
            continue
        error = (torch.tensor(channel.logprobs[number]) - torch.tensor(case["logprobs"])).abs().max().item()
        if error <= LOGIT_TOLERANCE:
            errors[case["name"]] = error
        else:
            yield Finding(f"a log-probability of {case['name']} is {error:.2g} off, over {LOGIT_TOLERANCE}", "failed")
    if errors:
        yield Finding(f"{', '.join(errors)}: golden tokens, and log-probabilities within {max(errors.values()):.1g}")
