"""This module works out what a job's container mounts, and where the files that it sees lie on the host."""

import os
from pathlib import Path

from kimi_launch.orchestrator.node.kernel_cache.opening import DEFAULT_PARENT
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.sides import sides_of
from kimi_launch.workers.spec.errors import LaunchError


def secret_files(recipe: Recipe) -> list[str]:
    """Returns the paths of the server's keys and certificate."""
    server = recipe.server
    tls = (server.tls.cert_file, server.tls.key_file) if server.tls else ()
    return [path for path in (server.api_key_file, server.api_keys_file, *tls) if path]


def listed_mounts(recipe: Recipe) -> list[tuple[Path, Path]]:
    """Returns the source and the target of each mount that the recipe lists."""
    mounts = [mount.split(":")[:2] for mount in recipe.slurm.container.mounts] if recipe.slurm.container else []
    return [(Path(paths[0]), Path(paths[-1])) for paths in mounts]


def on_host(recipe: Recipe, path: str) -> Path:
    """Returns the file that the job finds at `path`. A later mount hides an earlier one."""
    for source, target in reversed(listed_mounts(recipe)):
        if Path(path).is_relative_to(target):
            return source / Path(path).relative_to(target)
    return Path(path)


def comes_with_a_folder(recipe: Recipe, folder: Path, path: str) -> bool:
    """Tells whether the container sees this file through the working folder, or a folder that the recipe mounts."""
    found = on_host(recipe, path)
    if found != Path(path):
        return Path(path) not in (target for _, target in listed_mounts(recipe))
    same = [folder, *(source for source, target in listed_mounts(recipe) if source == target)]
    return all(set(each.parents) & set(same) for each in (found, Path(os.path.realpath(found))))


def container_mounts(recipe: Recipe, folder: Path, run_dir: Path | None) -> list[str]:
    """Returns the paths that the job is known to use, and then the recipe's mounts. The script adds the run folder."""
    assert recipe.slurm.container is not None
    sides = sides_of(recipe).values()
    drafters = [side.speculative_config.speculative_model for side in sides if side.speculative_config]
    # A file that is mounted by itself stays the old one when it is replaced, so that is the last resort.
    secrets = [
        path
        for path in secret_files(recipe)
        if on_host(recipe, path) == Path(path) and not comes_with_a_folder(recipe, folder, path)
    ]
    inputs = [recipe.model, *drafters, *secrets, *(side.kernels.tuning for side in sides)]
    read = [each for path in inputs if path and os.path.isabs(path) for each in _with_blobs(path)]
    paths = dict.fromkeys(read, ":ro") | {str(folder): ""}
    for path in (*paths, str(run_dir or "")):
        if path == "/" or "," in path or ":" in path:
            raise LaunchError(f"a container cannot mount {path!r}; use a path other than /, with no comma or colon")
    if recipe.kernels.cache_dir is None:  # a container's own would end with the job
        paths[str(DEFAULT_PARENT)] = ""
    return [*(f"{path}:{path}{flags}" for path, flags in paths.items()), *recipe.slurm.container.mounts]


def _with_blobs(path: str) -> list[str]:
    """A snapshot in the hub's cache holds only links to its repository's blobs, which may link on to shared ones."""
    if Path(path).parent.name != "snapshots":
        return [path]
    repository = Path(path).parents[1]
    shared = repository.parent / "blobs"
    return [str(repository), str(shared)] if shared.is_dir() else [str(repository)]
