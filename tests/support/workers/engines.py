"""Engines in the test's own process, with no Ray and no HTTP."""

import torch

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Worker
from tests.support.golden import LOGIT_TOLERANCE, MODELS

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def settings_for(model="mini-k3", **changes):
    """FP32 on one rank, for a golden miniature's name or a folder."""
    folder = MODELS.get(model, model)
    defaults = {
        "model": read_config(folder).first_layers(changes.pop("max_layers", None)),
        "checkpoint": folder,
        "parallel_config": ParallelConfig(1, 1),
        "dtype": "float32",
        "kernels": KernelPolicy(changes.pop("backend", "auto"), capability=CAPABILITY),
        "max_batch_size": 16,
        "max_num_tokens": 2048,
        "max_seq_len": 1024,
        "kv_cache_max_tokens": 8192,
    }
    return EngineSettings(**defaults | changes)


def loaded_rank(settings):
    """Its steps overlap as a GPU's would, although a CPU's are done as soon as they are started."""
    rank = Worker(settings, 0, DEVICE)
    rank.load()
    rank.allocate()
    rank.runner.is_done = lambda _: False
    return rank


def greedy(request_id, prompt, max_tokens=16, **fields):
    return Request(id=request_id, prompt=prompt, max_tokens=max_tokens, sampling=SamplingParams(logprobs=0), **fields)


def assert_golden(output, case):
    """The answer may be longer than the golden one."""
    length = len(case["greedy"])
    assert output.token_ids[:length] == case["greedy"], case["name"]
    logprobs = [each.chosen for each in output.logprobs[:length]]
    torch.testing.assert_close(logprobs, case["logprobs"], rtol=0, atol=LOGIT_TOLERANCE)


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.token_ids, output.finish_reason) == (wanted.token_ids, wanted.finish_reason)
        chosen = [[scores.chosen for scores in each.logprobs] for each in (output, wanted)]
        torch.testing.assert_close(*chosen, rtol=0, atol=LOGIT_TOLERANCE)


def merge_outputs(outputs):
    """Each request's outputs joined into its first, by request id."""
    merged = {}
    for output in outputs:
        whole = merged.setdefault(output.request_id, output)
        scores = list(output.prompt_logprobs or [])
        if whole is output:
            whole.prompt_logprobs = scores
            whole.logprobs = None if output.logprobs is None else list(output.logprobs)
        else:
            assert whole.finish_reason is None
            assert not (scores and whole.token_ids)
            assert output.cached_tokens == 0
            whole.prompt_logprobs += scores
            whole.token_ids += output.token_ids
            if output.logprobs:
                whole.logprobs += output.logprobs
            whole.finish_reason, whole.error = output.finish_reason, output.error
    return merged


def complete(engine, requests):
    """Submit `requests` together, and return their whole outputs in the same order."""
    for request in requests:
        engine.scheduler.add_request(request)
    outputs = []
    while engine.scheduler.has_requests:
        outputs += engine.step()
    merged = merge_outputs(outputs)
    return [merged[request.id] for request in requests]
