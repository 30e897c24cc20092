"""This module reads srt-slurm's files, in which a worker is what we call an instance.

Older files spread a role's values over `resources` and `backend`. Newer ones gather them under `roles`.
"""

import re
import shlex
from typing import Any, get_args

from kimi_launch.orchestrator.convert.engines import translate
from kimi_launch.orchestrator.convert.notes import Notes
from kimi_launch.orchestrator.convert.options import Options
from kimi_launch.orchestrator.convert.server import Keys, Server, present
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.foreign_flags import ENGINE_NAMES, Engine
from kimi_launch.orchestrator.recipe.schema import GpuName
from kimi_launch.workers.spec.settings import Role

_ROLES: dict[str, Role] = {"agg": "both", "prefill": "prefill", "decode": "decode"}
_SECTIONS = ("model", "resources", "backend", "engine", "slurm", "roles")  # whose leftovers are listed key by key


def is_srt_slurm(tree: dict[str, Any]) -> bool:
    return any(isinstance(tree.get(name), dict) for name in ("resources", "roles", "base"))


class SrtSlurmFile:
    """This reader removes each key that it translates, and lists the rest."""

    def __init__(self, tree: dict[str, Any], notes: Notes) -> None:
        if "base" in tree or "sweep" in tree:
            raise RecipeError("this srt-slurm file describes several jobs; write out the one to convert")
        self._tree, self._notes = tree, notes

    def servers(self) -> list[Server]:
        shared, env = self._shared_keys(), self._section("environment")
        engine = self._engine_name("backend") or self._engine_name("engine")
        servers = [server for name in _ROLES if (server := self._server(name, engine, env))]
        if not servers:
            raise RecipeError("this srt-slurm file has no workers; give their number, as resources.agg_workers does")
        for server in servers:
            server.keys |= shared
        if self._take("backend", "mooncake_kv_store"):
            reason = "kv_cache_config.host_cache_size gives each rank a host tier instead"
            self._notes.leave_out(["backend.mooncake_kv_store"], reason)
        for name, value in self._tree.items():
            inside = name in _SECTIONS and isinstance(value, dict)
            self._notes.leave_out([f"{name}.{key}" for key in value if value[key]] if inside else [name])
        return servers

    def _server(self, name: str, engine: str | None, env: dict[str, Any]) -> Server | None:
        long_name = "aggregated" if name == "agg" else name
        workers = self._count(("roles", name, "workers"), ("resources", f"{name}_workers"))
        if not workers:
            return None
        # srt-slurm's own default is SGLang.
        engine = self._engine_name("roles", name, "engine") or engine or "sglang"
        options = Options(_known_engine(engine), self._notes)
        options.read_mapping(
            self._section("roles", name, "args") | self._section("backend", f"{engine}_config", long_name)
        )
        options.read_env(
            env | self._section("roles", name, "env") | self._section("backend", f"{long_name}_environment")
        )
        server = translate(options)
        gpus = self._count(("roles", name, "gpus"), ("resources", f"gpus_per_{name}"))
        nodes = self._count(("roles", name, "nodes"), ("resources", f"{name}_nodes"))
        if not gpus and nodes and self._gpus_per_node:
            gpus = nodes * self._gpus_per_node // workers
        if gpus and gpus < server.ranks:
            raise RecipeError(f"each {long_name} worker has {gpus} GPUs, and its parallel sizes need {server.ranks}")
        if gpus and gpus > server.ranks:
            self._notes.remark(f"each {long_name} worker has {gpus} GPUs, and its parallel sizes use {server.ranks}")
        self._notes.leave_out(f"roles.{name}.{key}" for key in self._section("roles", name))
        return Server(server.keys, _ROLES[name], server.instances * workers, nodes)

    def _shared_keys(self) -> Keys:
        self._gpus_per_node = self._count(("resources", "gpus_per_node"))
        directives = self._section("sbatch_directives").items()
        keys = {
            "model": self._model(),
            "cluster.gpu": self._gpu(),
            "cluster.gpus_per_node": self._gpus_per_node,
            "slurm.account": self._take("slurm", "account"),
            "slurm.partition": self._take("slurm", "partition"),
            "slurm.time": self._take("slurm", "time_limit"),
            "slurm.directives": [
                f"--{name}={shlex.quote(' '.join(str(value).split()))}" if value else f"--{name}"
                for name, value in directives
            ],
        }
        return present(keys)

    def _model(self) -> str | None:
        """A bare name is an alias in the cluster's own settings, which the file's `identity` may spell out."""
        path = str(self._take("model", "path") or "").removeprefix("hf:")
        if "/" in path:
            return path
        if repo := self._take("identity", "model", "repo"):
            self._notes.remark("model.path is one of srt-slurm's aliases, so the model is identity.model.repo")
        return repo or path or None

    def _gpu(self) -> str | None:
        """A name may have more after the kind, as h200-sxm has."""
        if (name := self._take("resources", "gpu_type")) is None:
            return None
        gpu = next((gpu for gpu in get_args(GpuName) if re.match(rf"{gpu}($|[-_])", str(name).lower())), None)
        if gpu is None:
            self._notes.leave_out([f"resources.gpu_type {name}"], "that GPU is not supported")
        return gpu

    def _engine_name(self, *path: str) -> str | None:
        name = self._take(*path, "type") or (self._take(*path) if isinstance(self._at(path), str) else None)
        return None if name is None else str(name)

    def _count(self, *paths: tuple[str, ...]) -> int | None:
        """Returns the first that is given. A decode side that shares the prefill side's nodes has none of its own."""
        for path in paths:
            if (value := self._take(*path)) == "colocate":
                return 0
            if value is not None and not re.fullmatch(r"[0-9]{1,6}", str(value)):
                raise RecipeError(f"{'.'.join(path)} is {str(value)[:40]!r}; it must be a whole number")
            if value is not None:
                return int(value)
        return None

    def _section(self, *path: str) -> dict[str, Any]:
        section = self._take(*path) or {}
        if not isinstance(section, dict):
            raise RecipeError(f"{'.'.join(path)} must be a section of keys and values")
        return section

    def _take(self, *path: str) -> Any:
        section = self._at(path[:-1])
        return section.pop(path[-1], None) if isinstance(section, dict) else None

    def _at(self, path: tuple[str, ...]) -> Any:
        value: Any = self._tree
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value


def _known_engine(name: str) -> Engine:
    for engine in ENGINE_NAMES:
        if name == engine:
            return engine
    advice = "; `check` reads a worker's TensorRT-LLM options as they are" if name == "trtllm" else ""
    raise RecipeError(f"this srt-slurm file is for {name[:40]!r}, and only vllm and sglang are converted{advice}")
