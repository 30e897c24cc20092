"""A job script holds the recipe as it was checked, so later edits and the submitting folder change nothing."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from kimi_launch.orchestrator.cluster.slurm_allocation import NOT_FOR_STEPS, WHOLE_NODE_STEP
from kimi_launch.orchestrator.node.kernel_cache.opening import DEFAULT_PARENT
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.schema import Container
from kimi_launch.orchestrator.recipe.sides import sides_of
from kimi_launch.orchestrator.slurm.quoting import directive_line, shell_word, shell_words
from kimi_launch.orchestrator.slurm.resources import Options
from kimi_launch.workers.spec.errors import LaunchError


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job is all that a script is written from: the recipe, sbatch's options, and a client command if any."""

    recipe: Recipe
    options: Options
    nodes: int
    folder: Path  # where it runs; this and `run_dir` are absolute
    run_dir: Path | None  # None: one named for the job, under `runs`
    command: Sequence[str]

    @property
    def runs(self) -> Path:
        return self.folder / "runs"

    def run_folder(self, job_id: str) -> Path:
        return self.run_dir or self.runs / job_id


def job_script(job: Job) -> str:
    run_folder = shell_word(str(job.run_dir)) if job.run_dir else f'{shell_word(str(job.runs))}/"$SLURM_JOB_ID"'
    # Every line of this YAML is ASCII, and is indented or has a colon: none ends the here-document or is a directive.
    recipe = yaml.safe_dump(job.recipe.model_dump(mode="json", exclude_unset=True), sort_keys=False)
    container = job.recipe.slurm.container
    lines = [
        "#!/usr/bin/env bash",
        *(directive_line(name, value) for name, value in job.options.items()),
        "set -e",
        f"cd {shell_word(str(job.folder))}",
        f"run_folder={run_folder}",
        'mkdir -p "$run_folder"',
        f"cat >\"$run_folder/submitted.yaml\" <<'RECIPE'\n{recipe}RECIPE",
        *(_in_container(job, container) if container else _on_host(job)),
    ]
    return "\n".join(lines) + "\n"


def _serve(job: Job, *flags: str) -> str:
    client = ["--", *job.command] if job.command else []
    return f'serve "$run_folder/submitted.yaml" --run-dir "$run_folder" {shell_words([*flags, *client])}'.rstrip()


def _on_host(job: Job) -> Iterator[str]:
    if setup := job.recipe.slurm.setup:
        yield f"eval {shell_word(setup)}"
        yield f"exec kimi-launch {_serve(job)}"
    else:  # -P keeps the working folder's files from standing in for modules
        yield f"exec {shell_word(sys.executable)} -P -m kimi_launch {_serve(job)}"


def _in_container(job: Job, container: Container) -> Iterator[str]:
    """A container has no srun, so the script starts the other nodes."""
    setup = job.recipe.slurm.setup
    program = ["bash", "-ec", f'{setup}\nexec kimi-launch "$@"', "bash"] if setup else ["kimi-launch"]
    mounts = ",".join(_mounts(job, container))
    yield f"unset {shell_words(NOT_FOR_STEPS)}  # or srun would read them as a step's own request"
    yield "inside=("
    yield f"    {shell_words([*WHOLE_NODE_STEP, f'--container-image={container.image}'])}"
    yield f'    {shell_word(f"--container-mounts={mounts},")}"$run_folder:$run_folder"'
    yield f"    {shell_words([f'--container-workdir={job.folder}', *program])}"
    yield ")"
    if others := job.nodes - 1:
        place = f'--nodes={others} --ntasks={others} --exclude="$SLURMD_NODENAME"'
        yield f'srun {place} "${{inside[@]}}" join "$run_folder" &'
    serve = _serve(job, "--nodes-started") if others else _serve(job)
    yield "trap : TERM  # the server gets its own, and drains; srun would answer one by killing it"
    yield f'srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${{inside[@]}}" {serve}'


def _with_blobs(path: str) -> list[str]:
    """A snapshot in the hub's cache holds only links to its repository's blobs, which may link on to shared ones."""
    if Path(path).parent.name != "snapshots":
        return [path]
    repository = Path(path).parents[1]
    shared = repository.parent / "blobs"
    return [str(repository), str(shared)] if shared.is_dir() else [str(repository)]


def _mounts(job: Job, container: Container) -> list[str]:
    """Returns the paths that the job is known to use, and then the recipe's mounts. The script adds the run folder."""
    recipe, sides = job.recipe, sides_of(job.recipe).values()
    drafters = [side.speculative_config.speculative_model for side in sides if side.speculative_config]
    inputs = [recipe.model, *drafters, recipe.server.api_key_file, *(side.kernels.tuning for side in sides)]
    read = [each for path in inputs if path and os.path.isabs(path) for each in _with_blobs(path)]
    paths = dict.fromkeys(read, ":ro") | {str(job.folder): ""}
    for path in (*paths, str(job.run_dir or "")):
        if path == "/" or "," in path or ":" in path:
            raise LaunchError(f"a container cannot mount {path!r}; use a path other than /, with no comma or colon")
    if recipe.kernels.cache_dir is None:  # a container's own would end with the job
        paths[str(DEFAULT_PARENT)] = ""
    return [*(f"{path}:{path}{flags}" for path, flags in paths.items()), *container.mounts]
