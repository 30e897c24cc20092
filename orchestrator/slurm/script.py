"""A job script holds the recipe as it was checked, so later edits and the submitting folder change nothing."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from kimi_launch.orchestrator.cluster.slurm_allocation import NOT_FOR_STEPS, WHOLE_NODE_STEP
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.schema import Container
from kimi_launch.orchestrator.slurm.mounts import container_mounts
from kimi_launch.orchestrator.slurm.quoting import directive_line, shell_word, shell_words
from kimi_launch.orchestrator.slurm.resources import Options

_ENDPOINT = '"$run_folder/endpoint.json"'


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
        f"rm -f {_ENDPOINT}  # an earlier run may have been killed",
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
        server = f"kimi-launch {_serve(job)}"
    else:  # -P keeps the working folder's files from standing in for modules
        server = f"{shell_word(sys.executable)} -P -m kimi_launch {_serve(job)}"
    if job.recipe.slurm.requeue:
        yield from _supervised(job, server, on_term="pass_on TERM")
    else:
        yield f"exec {server}"


def _in_container(job: Job, container: Container) -> Iterator[str]:
    """A container has no srun, so the script starts the other nodes."""
    setup = job.recipe.slurm.setup
    program = ["bash", "-ec", f'{setup}\nexec kimi-launch "$@"', "bash"] if setup else ["kimi-launch"]
    mounts = ",".join(container_mounts(job.recipe, job.folder, job.run_dir))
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
    server = f'srun --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${{inside[@]}}" {serve}'
    # The server gets a SIGTERM of its own, and drains. srun would answer one by killing it, but passes SIGUSR1 on.
    yield from _supervised(job, server, on_term=":")


def _supervised(job: Job, server: str, *, on_term: str) -> Iterator[str]:
    """The shell outlives the server, to pass signals on and to call scontrol, which a container seldom has.

    Only a job that was serving when the signal came is requeued, so one that cannot start does not try for ever.
    """
    requeues = job.recipe.slurm.requeue
    if requeues:
        yield "requeue="
    yield 'pass_on() { kill -"$1" $server 2>/dev/null || :; }'
    yield f"{server} &"
    yield "server=$!"
    yield f"trap {shell_word(f'requeue=; {on_term}' if requeues else on_term)} TERM"
    yield f"trap '[[ ! -e {_ENDPOINT} ]] || requeue=1; pass_on USR1' USR1" if requeues else "trap 'pass_on USR1' USR1"
    yield "while kill -0 $server 2>/dev/null; do wait $server || :; done  # a signal cuts a wait short"
    yield "status=0"
    yield "wait $server || status=$?"
    yield f"((status < 128)) || rm -f {_ENDPOINT}  # a server that was killed could not"
    if requeues:
        yield '[[ -z $requeue ]] || scontrol requeue Incomplete "$SLURM_JOB_ID"  # which leaves a cancelled job alone'
    yield "exit $status"
