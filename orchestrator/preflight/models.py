"""Find a recipe's model: in a folder, in the package, or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kimi_launch.orchestrator.recipe.reading import SHIPPED
from kimi_launch.workers.spec.checkpoint import INDEX_FILE, LONE_FILE, Entry, shard_paths
from kimi_launch.workers.spec.errors import LaunchError

BUNDLED = SHIPPED / "models"
# The package has these models' shapes, so checking them needs no download.
PUBLISHED = {
    "moonshotai/kimi-k3": BUNDLED / "kimi-k3-shapes",
    "moonshotai/kimi-linear-48b-a3b-instruct": BUNDLED / "kimi-linear-48b-shapes",
}
PUBLISHED_DRAFTER = "inferact/kimi-k3-dspark", BUNDLED / "kimi-k3-dspark-shapes"
# All that is read besides the weights. A checkpoint's Python code is never fetched.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
    "preprocessor_config.json",
    INDEX_FILE,
)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def local_folder(model: str) -> Path | None:
    """The model's folder, or None for a hub id."""
    if os.path.isabs(model):
        if not os.path.isdir(model):
            raise LaunchError(f"model {model} is not a folder; give the folder that holds config.json")
        return Path(model)
    if _HUB_ID.fullmatch(model):
        return None
    bundled = sorted(path.name for path in BUNDLED.iterdir() if path.is_dir() and not path.name.endswith("-shapes"))
    if model not in bundled:
        raise LaunchError(
            f"model {model} is not a folder, a Hugging Face id (owner/name) or a bundled model ({', '.join(bundled)})"
        )
    return BUNDLED / model


def config_folder(model: str) -> Path:
    """A folder with the model's config, at the cost of one small download at most."""
    return local_folder(model) or PUBLISHED.get(model.lower()) or _download(model, ["config.json"])


def drafter_folder(drafter: str | None) -> Path | None:
    """A folder with the drafter's config, if that takes no download."""
    name, shapes = PUBLISHED_DRAFTER
    if drafter is None or drafter.lower() == name:
        return shapes
    return Path(drafter) if os.path.isabs(drafter) and os.path.isdir(drafter) else None


def hub_headers(model: str) -> dict[str, Entry]:
    """Each tensor's dtype and shape, from the first bytes of the model's shards."""
    from huggingface_hub import get_safetensors_metadata

    with _hub_errors(model, progress=False):
        files = get_safetensors_metadata(model).files_metadata
    return {
        name: Entry(Path(file), 0, tensor.data_offsets[1] - tensor.data_offsets[0], tensor.dtype, tuple(tensor.shape))
        for file, header in files.items()
        for name, tensor in header.tensors.items()
    }


def dummy_folder(model: str) -> Path:
    """A folder for serving random weights. The published models' have no tokenizer, and need no download."""
    return local_folder(model) or PUBLISHED.get(model.lower()) or _download(model, SMALL_FILES)


def weights_folder(model: str, layers: int) -> Path:
    """A folder with the weights of the first `layers`. The launcher downloads them once, for all ranks."""
    if folder := local_folder(model):
        return folder
    folder = _download(model, SMALL_FILES)
    indexed = (folder / INDEX_FILE).exists()
    shards = [str(path.relative_to(folder)) for path in shard_paths(folder, layers)] if indexed else [LONE_FILE]
    return _download(model, shards, revision=folder.name, progress=True)  # a snapshot is named by its commit


def _download(model: str, files: Sequence[str], revision: str | None = None, *, progress: bool = False) -> Path:
    from huggingface_hub import snapshot_download  # takes longer to import than a whole check

    with _hub_errors(model, progress=progress):
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(files)))


@contextmanager
def _hub_errors(model: str, *, progress: bool) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    (enable_progress_bars if progress else disable_progress_bars)()
    try:
        yield
    except Exception as error:  # the hub's own errors, its HTTP client's, and the disk's share no base class
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise LaunchError(
            f"model {model} is not a folder here, and downloading it from the Hugging Face Hub failed: {reason}\n"
            "  check the name, the network and the disk; sign in with `hf auth login`; or pass --model FOLDER"
        ) from None
