"""A rehearsal runs a recipe's layout on CPU ranks with a miniature of its model, and compares it with one rank."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.config.topology import gpu_name, total_ranks
from kimi_launch.orchestrator.launcher.deployment import launch
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.recipe.sides import is_shared, overridden_keys
from kimi_launch.orchestrator.utils.http_client import ServerClient, server_url
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.model.loader.random_weights import random_tensor, write_random_checkpoint
from kimi_launch.workers.spec.drafter_config import DrafterConfig, parse_drafter_config
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.miniature import VOCAB, miniature_config, miniature_drafter_config
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE
from kimi_launch.workers.spec.weights.drafter import drafter_weights

TOLERANCE = 5e-3  # in log-probability; FP32 sums in another order differ by far less, even through an FP8 cache
NEW_TOKENS = 4
STEP_TOKENS = 48  # so that the longest prompt is cut into chunks, and its last runs beside decodes
PROMPT_LENGTHS = (1, 9, 70)
# A token that is forced to repeat, so that the suffix automaton drafts. Log-probabilities do not count the bias.
ECHOED = 5
DRAFTER_FOLDER = "drafter"
HOST_CACHE_BYTES = 16 * 2**20  # at most, on each rank
MOST_RANKS = 16  # A fleet with more is cut down to two instances.
_TIMEOUT_S = 3600


class Answer(NamedTuple):
    """An answer is the tokens that were generated for one prompt, with their log-probabilities."""

    token_ids: list[int]
    logprobs: list[float]


def rehearse(inputs: PreflightInput, say: Callable[[str], None]) -> float:
    """Returns the largest difference in log-probability. Raises `LaunchError` if the answers differ."""
    settings = inputs.settings
    with tempfile.TemporaryDirectory(prefix="kimi-rehearsal-") as folder:
        model = settings.model
        say(f"writing a miniature with {len(model.layer_types)} layers and {model.mla.num_attention_heads} heads")
        write_miniature(model, _dividing_all(inputs), Path(folder))
        if drafter := next(filter(None, (side.settings.drafter for side in inputs.sides)), None):
            write_miniature_drafter(drafter, model, Path(folder, DRAFTER_FOLDER))
        on_cpus = _changed_on_each_side(inputs, lambda side: _on_cpus(side, folder)).changed({"kernels": None})
        longest = on_cpus.settings.max_prompt_tokens - NEW_TOKENS
        prompts = [[(7 * i + n) % VOCAB for i in range(max(1, min(n, longest)))] for n in PROMPT_LENGTHS]
        say(f"rehearsing {layout_name(on_cpus.recipe)} on {total_ranks(on_cpus.recipe)} CPU ranks of this machine")
        if any(side.settings.fp8_activations for side in inputs.sides):
            with _served(on_cpus) as server:
                _ask(server, prompts)
            # Over K3's depth, values that round either way move the answers by ten times the tolerance.
            say("it answered with fp8_activations; comparing without that key, whose rounding would hide a fault")
            on_cpus = _changed_on_each_side(on_cpus, lambda _: {"fp8_activations": False})
        repeated = prompts[-1:] if settings.enable_block_reuse else []
        echoes = [[ECHOED] * max(1, min(9, longest))] if settings.max_draft_len else []
        with _served(on_cpus) as server:
            answers, _ = _ask(server, prompts)
            for prompt in repeated:
                again, reused = _ask(server, [prompt])
                answers += again
                say(f"asked the longest prompt again: {reused} of its {len(prompt)} tokens came from the cache")
            if echoes:
                answers += _ask(server, echoes, forced=ECHOED)[0]
                counts = server.get("/status")["speculation"]
                say(f"drafted {counts['drafted_tokens']} tokens, of which {counts['accepted_tokens']} were accepted")
            if inputs.recipe.disaggregation:
                say(f"the prefill side handed over {counted(_handed_over(server), 'prompt')}")
        say("asking one rank the same" + (", without drafting" if echoes else ""))
        with _served(replace(on_cpus, recipe=on_cpus.sides[-1].recipe).changed(_ONE_RANK)) as server:
            expected, _ = _ask(server, prompts + repeated)
            if echoes:
                expected += _ask(server, echoes, forced=ECHOED)[0]
        return compare(answers, expected)


def _handed_over(server: ServerClient) -> int:
    """A failed handover costs only a recompute, so the answers cannot show it."""
    status = server.get("/status")
    if status["failed_handovers"] or not status["handed_over_requests"]:
        raise LaunchError(
            f"the rehearsal failed: {status['handed_over_requests']} handovers succeeded and "
            f"{status['failed_handovers']} failed; try another disaggregation.transport"
        )
    return int(status["handed_over_requests"])


def _dividing_all(inputs: PreflightInput) -> ParallelConfig:
    """Returns a layout whose experts, and their width, every side can share out."""
    layouts = [side.settings.parallel_config for side in inputs.sides]
    groups = math.lcm(*(layout.ep_size for layout in layouts))
    return ParallelConfig(groups * math.lcm(*(layout.moe_tp_size for layout in layouts)), groups)


def _changed_on_each_side(inputs: PreflightInput, changes_for: Callable[[PreflightInput], Changes]) -> PreflightInput:
    changes: Changes = {}
    for side in inputs.sides:
        for key, value in changes_for(side).items():
            changes[f"disaggregation.{side.role}.{key}" if side.whole and not is_shared(key) else key] = value
    changed = inputs.changed(changes)
    return changed.changed(dict.fromkeys(overridden_keys(changed.recipe)))  # They would only earn a warning.


def write_miniature(model: ModelConfig, parallel_config: ParallelConfig, folder: Path) -> None:
    write_random_checkpoint(miniature_config(model, parallel_config), folder, calm=True)


def write_miniature_drafter(drafter: DrafterConfig, model: ModelConfig, folder: Path) -> None:
    config = miniature_drafter_config(drafter, model)
    stored = (source for weight in drafter_weights(parse_drafter_config(config)) for source in weight.sources)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({each.name: random_tensor(each.name, each, torch.device("cpu")) for each in stored}, folder / LONE_FILE)


def compare(answers: list[Answer], expected: list[Answer]) -> float:
    worst = 0.0
    for index, (ours, theirs) in enumerate(zip(answers, expected, strict=True)):
        for position, difference in enumerate(_differences(ours, theirs)):
            if not difference <= TOLERANCE:
                raise LaunchError(
                    f"the rehearsal failed: at token {position} of answer {index}, the layout gave "
                    f"{ours.token_ids[position]} (log-probability {ours.logprobs[position]:.4f}) and one rank gave "
                    f"{theirs.token_ids[position]} ({theirs.logprobs[position]:.4f}); do not launch this recipe"
                )
            worst = max(worst, difference)
    return worst


def _differences(ours: Answer, theirs: Answer) -> Iterator[float]:
    for our_id, their_id, our_logprob, their_logprob in zip(
        ours.token_ids, theirs.token_ids, ours.logprobs, theirs.logprobs, strict=True
    ):
        yield abs(our_logprob - their_logprob) if our_id == their_id else float("inf")


_ONE_RANK: Changes = {
    "instances": 1,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "pp_partition": None,
    "moe_expert_parallel_size": None,
    "moe_tensor_parallel_size": None,
    "enable_attention_dp": False,
    "attention_dp_size": None,
    "decode_context_parallel_size": 1,
    "max_num_tokens": 256,
    "speculative_config": None,
    "cuda_graph_config": None,
    "kv_cache_config.enable_block_reuse": False,
    "kv_cache_config.host_cache_size": 0,
}


def _on_cpus(inputs: PreflightInput, folder: str) -> Changes:
    """Returns changes that keep the layout, page size and features, and drop the real machines and weights."""
    recipe, settings = inputs.recipe, inputs.settings
    drafting: Changes = {"speculative_config.backoff": False} if settings.max_draft_len else {}
    if settings.drafter:
        drafting["speculative_config.speculative_model"] = str(Path(folder, DRAFTER_FOLDER))
    # Even the short prompts are handed over, and a slow machine must not make a transfer late.
    apart = {"disaggregation.min_remote_tokens": 1, "disaggregation.transfer_timeout_s": _TIMEOUT_S}
    step_tokens = max(STEP_TOKENS, 1 + settings.max_draft_len) if recipe.enable_chunked_prefill else 256
    return {
        **drafting,
        **(apart if inputs.whole else {}),
        **_as_on_gpus(inputs),
        "model": folder,
        "load_format": "auto",
        "dtype": "float32",
        "cluster": {"gpu": "cpu"},
        "instances": _instances(inputs),
        "kernels": None,
        "server": {"port": 0},  # a real collector must not get the miniature's traces
        "pp_partition": list(settings.pp_partition) or None,  # the miniature's own bytes would move the boundaries
        "min_sequence_parallel_tokens": _sequence_parallel_tokens(inputs),
        "max_batch_size": min(recipe.max_batch_size, len(PROMPT_LENGTHS)),
        "max_num_tokens": min(recipe.max_num_tokens, step_tokens),
        "max_seq_len": 256,
        "kv_cache_config.max_tokens": None,
        "kv_cache_config.dtype": "fp8" if settings.fp8_cache else "auto",
        "kv_cache_config.host_cache_size": min(settings.host_cache_size, HOST_CACHE_BYTES),
        "kv_events": None,  # a real router must not hear of the miniature's blocks
        "supervision": {"step_timeout_s": _TIMEOUT_S},
    }


def _instances(side: PreflightInput) -> int:
    if total_ranks(side.whole or side.recipe) <= MOST_RANKS:
        return side.recipe.instances
    return 1 if side.whole else min(side.recipe.instances, 2)


def _as_on_gpus(inputs: PreflightInput) -> Changes:
    """Turns on what the recipe's GPUs would do by default, and a CPU would not."""
    settings, gpu = inputs.settings, GPUS.get(gpu_name(inputs.recipe))
    in_one_domain = gpu is not None and settings.parallel_config.attn_tp_size <= gpu.nvlink_domain
    splits = settings.splits_projections(1, symmetric=in_one_domain and settings.symmetric_all_reduce)
    pads = settings.cuda_graph_batch_sizes and settings.cuda_graph_enable_padding
    return {"moe_config.split_projections": splits} | ({"cuda_graph_config.enable_padding": True} if pads else {})


def _sequence_parallel_tokens(inputs: PreflightInput) -> int:
    """If the recipe's full steps are run by token, so are the rehearsal's longer ones."""
    least = inputs.settings.min_sequence_parallel_tokens
    return min(least, STEP_TOKENS // 3) if least <= inputs.settings.max_num_tokens else least


@contextmanager
def _served(inputs: PreflightInput) -> Iterator[ServerClient]:
    with launch(inputs.recipe) as deployment, closing(ServerClient(server_url(deployment.url), None)) as client:
        yield client


def _ask(server: ServerClient, prompts: list[list[int]], forced: int | None = None) -> tuple[list[Answer], int]:
    """Returns the answers, and how many of the prompts' tokens came from the cache."""
    fields = {"prompt": prompts, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0, "return_token_ids": True}
    bias = {} if forced is None else {"logit_bias": {str(forced): 100}}
    reply = server.post("/v1/completions", fields | bias | {"ignore_eos": True})
    answers = [Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]
    return answers, reply["usage"]["prompt_tokens_details"]["cached_tokens"]
