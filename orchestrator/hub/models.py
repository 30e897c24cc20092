"""This module finds a recipe's model or drafter: in a folder, in the package, or on the Hugging Face Hub."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.reading import SHIPPED
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.quantisation import QUANT_CONFIG_FILE
from kimi_launch.workers.spec.weights.checkpoint import INDEX_FILE, LONE_FILE, Entry, shard_paths

BUNDLED = SHIPPED / "models"
# The package has these models' shapes, so checking them needs no download.
PUBLISHED = {
    "moonshotai/kimi-k3": BUNDLED / "kimi-k3-shapes",
    "moonshotai/kimi-k3.1-pro": BUNDLED / "kimi-k3.1-shapes",
    "nvidia/kimi-k3-nvfp4": BUNDLED / "kimi-k3-nvfp4-shapes",
    "nvidia/kimi-k3.1-pro-nvfp4": BUNDLED / "kimi-k3.1-nvfp4-shapes",
    "redhatai/kimi-k3-nvfp4": BUNDLED / "kimi-k3-compressed-nvfp4-shapes",
    "moonshotai/kimi-linear-48b-a3b-instruct": BUNDLED / "kimi-linear-48b-shapes",
    "inferact/kimi-k3-dspark": BUNDLED / "kimi-k3-dspark-shapes",
    "inferact/kimi-k3.1-pro-dspark-preview": BUNDLED / "kimi-k3.1-dspark-shapes",
}
CONFIG_FILES = ("config.json", QUANT_CONFIG_FILE)
# All that is read besides the weights. A checkpoint's Python code is never fetched.
SMALL_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
    "preprocessor_config.json",
    INDEX_FILE,
)
HUB_TIMEOUT_S = 10.0

Role = Literal["model", "drafter"]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FOLDER_OPTIONS: dict[Role, str] = {
    "model": "--model FOLDER",
    "drafter": "--set speculative_config.speculative_model=FOLDER",
}


class Absent(LaunchError):
    """A folder or a download is not available here, though it may be on another machine."""


def local_folder(model: str, role: Role = "model") -> Path | None:
    """Returns the model's folder, or None for a hub id."""
    if os.path.isabs(model):
        if not os.path.isdir(model):
            raise Absent(f"{role} {model} is not a folder; give the folder that holds config.json")
        return Path(model)
    if _HUB_ID.fullmatch(model):
        return None
    names = sorted(path.name for path in BUNDLED.iterdir() if path.is_dir() and not path.name.endswith("-shapes"))
    bundled = [name for name in names if role == ("drafter" if name.endswith("-dspark") else "model")]
    if model not in bundled:
        raise LaunchError(
            f"{role} {model} is not a folder, a Hugging Face id (owner/name) or a bundled {role} ({', '.join(bundled)})"
        )
    return BUNDLED / model


def config_folder(model: str, role: Role = "model") -> Path:
    """Returns a folder with the model's config, for which no weights are downloaded."""
    known = local_folder(model, role) or PUBLISHED.get(model.lower())
    # A mere check must not turn offline nodes to a newer snapshot, which has no weights.
    return known or _download(model, role, CONFIG_FILES, becomes_current=False)


def hub_headers(model: str, role: Role = "model") -> dict[str, Entry]:
    """Returns each tensor's dtype and shape, from the first bytes of the model's shards."""
    from huggingface_hub import get_safetensors_metadata, model_info

    with _hub_errors(model, role):
        commit = model_info(model, timeout=HUB_TIMEOUT_S).sha  # asking by branch would make this snapshot current
        files = get_safetensors_metadata(model, revision=commit).files_metadata
    return {
        name: Entry(Path(file), 0, tensor.data_offsets[1] - tensor.data_offsets[0], tensor.dtype, tuple(tensor.shape))
        for file, header in files.items()
        for name, tensor in header.tensors.items()
    }


def small_files_folder(model: str, role: Role = "model") -> Path:
    """Returns a folder with the checkpoint's own config, never our copy of it."""
    return local_folder(model, role) or _download(model, role, SMALL_FILES)


def dummy_folder(model: str, role: Role = "model") -> Path:
    """Returns a folder for serving random weights. For a published model it has no tokenizer, and is not fetched."""
    return PUBLISHED.get(model.lower()) or small_files_folder(model, role)


def weights_folder(model: str, layers: int, role: Role = "model") -> Path:
    """Returns a folder with the weights of the first `layers`. The launcher downloads them once, for all ranks."""
    if folder := local_folder(model, role):
        return folder
    folder = _download(model, role, SMALL_FILES)
    if missing := _missing_shards(folder, layers):
        from kimi_launch.orchestrator.hub.shards import fetch_shards

        with _hub_errors(model, role):
            fetch_shards(model, folder, [name for name in missing if not name.startswith("..")])
    return folder


def unfetched(recipe: Recipe, drafter: str | None) -> list[str]:
    """Returns the recipe's models whose weights a launch would have to download. The hub is not asked."""
    layers = {recipe.model: recipe.max_layers}
    return [name for name in from_the_hub(recipe, drafter) if not _is_cached(name, layers.get(name))]


def from_the_hub(recipe: Recipe, drafter: str | None) -> list[str]:
    """Returns the recipe's models whose weights a launch reads from the hub's cache."""
    if recipe.load_format == "dummy":
        return []
    return [name for name in (recipe.model, drafter) if name and _HUB_ID.fullmatch(name)]


def _is_cached(model: str, layers: int | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json")  # of the current snapshot
    return isinstance(config, str) and not _missing_shards(Path(config).parent, layers or sys.maxsize)


def _missing_shards(snapshot: Path, layers: int) -> list[str]:
    shards = shard_paths(snapshot, layers) if (snapshot / INDEX_FILE).exists() else [snapshot / LONE_FILE]
    return [os.path.relpath(path, snapshot) for path in shards if not path.exists()]


def _download(model: str, role: Role, files: Sequence[str], *, becomes_current: bool = True) -> Path:
    """Returns the hub's newest snapshot or, without a network, the last one that a fetch or a launch has used."""
    from huggingface_hub import model_info, snapshot_download  # takes longer to import than a whole check

    with _hub_errors(model, role):
        try:
            # The library's own first request has no time limit, and firewalls often just drop packets.
            commit = model_info(model, timeout=HUB_TIMEOUT_S).sha
        except Exception:
            with suppress(Exception):
                return Path(snapshot_download(model, allow_patterns=list(files), local_files_only=True))
            raise
        return Path(snapshot_download(model, revision=None if becomes_current else commit, allow_patterns=list(files)))


@contextmanager
def _hub_errors(model: str, role: Role) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:  # the hub's own errors, its HTTP client's, and the disk's share no base class
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise Absent(
            f"{role} {model} is not a folder here, and downloading it from the Hugging Face Hub failed: {reason}\n"
            f"  check the name, the network and the disk; sign in with `hf auth login`; or pass {_FOLDER_OPTIONS[role]}"
        ) from None
