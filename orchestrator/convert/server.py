"""This module describes one server in a recipe's terms, and translates what vLLM and SGLang have in common."""

import os
from dataclasses import dataclass, field
from typing import Any

from kimi_launch.orchestrator.convert.options import Options, spelled
from kimi_launch.orchestrator.convert.shell import UNKNOWN
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.foreign_flags import FLAGS
from kimi_launch.workers.spec.settings import Role

Keys = dict[str, Any]  # a recipe's values, by their dotted keys

DSPARK_DRAFTS = 7  # the block that the published drafters were trained for
LAYOUT_KEYS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "enable_attention_dp",
    "attention_dp_size",
    "moe_expert_parallel_size",
    "decode_context_parallel_size",
)
_LIBRARY_VARIABLES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "UCX_", "FI_")  # of libraries that our ranks use too
_DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "float": "float32"}
_DRAFTERS = {"dspark": "DSpark", "ngram": "SA", "ngram_gpu": "SA", "suffix": "SA"}


@dataclass
class Server:
    """This is what one command starts, or one kind of worker in an srt-slurm file."""

    keys: Keys = field(default_factory=dict)
    role: Role | None = "both"  # None if it exchanges caches, and does not say on which side
    instances: int = 1
    nodes: int | None = None  # of all its instances
    is_head: bool | None = True  # False for a further node of another command's server; None if that is unknown

    @property
    def ranks(self) -> int:
        return int(self.instances * self.keys["tensor_parallel_size"] * self.keys.get("pipeline_parallel_size", 1))


def layout_keys(*, ranks: int, stages: int, replicas: int, expert_groups: int, dcp_size: int) -> Keys:
    """Returns the keys of a layout whose stages have `ranks` each, without those that would have their default."""
    keys = {
        "tensor_parallel_size": ranks,
        "pipeline_parallel_size": stages if stages > 1 else None,
        "enable_attention_dp": True if replicas > 1 else None,
        "attention_dp_size": replicas if replicas not in (1, ranks) else None,
        "moe_expert_parallel_size": expert_groups if expert_groups != ranks else None,
        "decode_context_parallel_size": dcp_size if dcp_size > 1 else None,
    }
    return present(keys)


def present(keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if value not in (None, [])}


def refuse_axes(options: Options, *names: str) -> None:
    """Refuses parallel axes that we lack, since leaving one out would give another layout."""
    for name in names:
        if (size := options.size(name)) > 1:
            raise RecipeError(f"{spelled(name)} {size} asks for a parallel axis that is not supported; remove it")


def read_place(options: Options, server: Server, *rank_names: str) -> None:
    """Reads how many nodes the server has, and whether this command is for the first."""
    server.nodes = options.count("nnodes")
    for name in rank_names:
        if UNKNOWN in str(options.peek(name)) and server.is_head:
            server.is_head = None
        if options.count(name):
            server.is_head = False


def role_of(options: Options, name: str) -> Role:
    roles: dict[str, Role] = {
        "prefill": "prefill",
        "kv_producer": "prefill",
        "decode": "decode",
        "kv_consumer": "decode",
    }
    if UNKNOWN in str(options.peek(name)):
        raise RecipeError(f"{spelled(name)} depends on a variable; write one command for each side")
    return roles.get(options.text(name) or "", "both")


def drafting_keys(options: Options, method: str | None, model: str | None, drafts: int | None) -> Keys:
    if method is None or (drafter := _DRAFTERS.get(method.lower())) is None:
        if method or model or drafts:
            name = f"{method[:40]} drafting" if method else "drafting by a method that is not named"
            options.notes.leave_out([name], "the recipe does not draft; DSpark and SA are the drafters here")
        return {}
    if drafter == "SA":
        options.notes.remark(f"{method} drafting becomes SA, which also drafts from the request's own text")
    if drafts is None:
        options.notes.remark(f"the number of drafts is not given, so max_draft_len is {DSPARK_DRAFTS}")
    keys = {
        "speculative_config.decoding_type": drafter,
        "speculative_config.max_draft_len": DSPARK_DRAFTS if drafts is None else drafts,
        "speculative_config.speculative_model": _anchored(model) if model and drafter == "DSpark" else None,
    }
    return present(keys)


def graph_keys(*, is_eager: bool, largest: int | None, sizes: list[int]) -> Keys:
    if is_eager:
        return {"cuda_graph_config": None}
    return present({"cuda_graph_config.max_batch_size": largest, "cuda_graph_config.batch_sizes": sorted(set(sizes))})


def common_keys(options: Options) -> Keys:
    """Takes the options that are copied as they are, and those that both engines mean in the same way."""
    if options.peek("ssl_certfile") and options.peek("ssl_keyfile") is None:  # One file then holds both.
        options.read_mapping({"ssl_keyfile": options.peek("ssl_certfile")})
    keys = _copied_keys(options) | _precision_keys(options) | _event_keys(options) | _env_keys(options)
    if "model" in keys:
        keys["model"] = _anchored(keys["model"])
    if names := options.texts("served_model_name"):
        keys |= present({"server.served_model_name": names[0], "server.model_aliases": names[1:]})
    options.leave_out(["api_key"], "put the key in a file, and name that in server.api_key_file")
    if options.peek("load_format") in ("auto", "dummy"):
        keys["load_format"] = options.text("load_format")
    return {key: value for key, value in keys.items() if value != "auto"}


def _copied_keys(options: Options) -> Keys:
    readers = {"text": options.text, "count": options.count, "list": options.texts}
    keys: Keys = {}
    for flag in FLAGS:
        if flag.form != "derived" and (names := flag.names(options.engine)):
            value = readers.get(flag.form, options.switch)(names[0])
            keys |= present({flag.key: not value if flag.form == "opposite" and value is not None else value})
    return keys


def _precision_keys(options: Options) -> Keys:
    """FP8 is the only lossy setting that is carried over, and only where the input names it."""
    keys: Keys = {}
    for name, key in (("dtype", "dtype"), ("kv_cache_dtype", "kv_cache_config.dtype")):
        value = str(options.peek(name)).lower()
        if value in _DTYPES:
            keys[key] = _DTYPES[value]
            options.take(name)
        elif name == "kv_cache_dtype" and value.startswith("fp8"):
            keys[key] = "fp8"
            options.take(name)
            options.notes.remark(f"--kv-cache-dtype {value[:20]} becomes {key}: fp8, which is E4M3 and lossy")
        else:
            options.leave_out([name], "that type is not supported, so the checkpoint's is used")
    return keys


def _event_keys(options: Options) -> Keys:
    is_enabled = options.switch("kv_events_config.enable_kv_cache_events")
    publisher = options.text("kv_events_config.publisher")
    if not (is_enabled if options.engine == "vllm" else publisher == "zmq"):
        return {}
    fields = {name: options.text(f"kv_events_config.{name}") for name in ("endpoint", "replay_endpoint", "topic")}
    endpoint = fields["endpoint"] = fields["endpoint"] or "tcp://*:5557"
    keys = {f"kv_events.{name}": value for name, value in fields.items()}
    binds = any(wildcard in endpoint for wildcard in ("*", "::", "0.0.0.0"))  # Both connect to any other address.
    steps = options.count("kv_events_config.buffer_steps")
    return present(keys | {"kv_events.bind": None if binds else False, "kv_events.buffer_steps": steps})


def _env_keys(options: Options) -> Keys:
    def is_carried(name: str, value: str) -> bool:
        return name.startswith(_LIBRARY_VARIABLES) and name.isidentifier() and UNKNOWN not in value and "{" not in value

    carried = {name: value for name, value in options.env.items() if is_carried(name, value)}
    others = [name for name in options.env if name not in carried]
    options.notes.leave_out(others, "of the environment, only fixed values for NCCL, UCX, Gloo and libfabric are kept")
    return {f"cluster.env.{name}": value for name, value in carried.items()}


def _anchored(model: str) -> str:
    """A relative folder is made absolute, since the recipe may be saved anywhere."""
    return os.path.abspath(model) if model.startswith(".") or os.path.isdir(model) else model
