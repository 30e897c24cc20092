"""These checks find, before a job waits in the queue, what would make it fail or disappoint once it runs."""

import os
from collections.abc import Iterator
from pathlib import Path

from kimi_launch.orchestrator.hub.models import from_the_hub
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.recipe.keys_file import read_keys_file
from kimi_launch.orchestrator.slurm.mounts import comes_with_a_folder, listed_mounts, on_host
from kimi_launch.orchestrator.slurm.requeueing import notice_s, signal_option
from kimi_launch.orchestrator.slurm.script import Job
from kimi_launch.orchestrator.slurm.submission import kill_wait_s
from kimi_launch.orchestrator.utils.api_key import read_api_key
from kimi_launch.orchestrator.utils.tls import Certificate

_USUAL_KILL_WAIT_S = 30


def require_secrets(recipe: Recipe) -> None:
    """Reads the server's keys and certificate as the job will, through its container's mounts."""
    if key_file := recipe.server.api_key_file:
        read_api_key(on_host(recipe, key_file), "server.api_key_file")
    if keys_file := recipe.server.api_keys_file:
        read_keys_file(str(on_host(recipe, keys_file)))
    if tls := recipe.server.tls:
        Certificate(str(on_host(recipe, tls.cert_file)), str(on_host(recipe, tls.key_file)))


def job_warnings(job: Job, drafter: str | None) -> Iterator[str]:
    yield from _of_the_drain(job)
    if job.recipe.slurm.container:
        yield from _of_the_container(job, drafter)


def _of_the_drain(job: Job) -> Iterator[str]:
    drain_s, known = job.recipe.supervision.drain_timeout_s, kill_wait_s()
    kill_wait = _USUAL_KILL_WAIT_S if known is None else known
    if drain_s >= kill_wait:
        whose = "Slurm's usual" if known is None else "this cluster's"
        yield (
            f"supervision.drain_timeout_s is {drain_s:g} s, but a job that is cancelled or preempted is killed after "
            f"{kill_wait} s ({whose} KillWait), with the requests that it still has; set the drain below that"
        )
    if "signal" in job.options and notice_s(job.options["signal"]) is None:
        yield (
            f"--signal={job.options['signal']} may end the job without a drain, or not reach the server; "
            f"use --signal={signal_option(job.recipe)}"
        )


def _of_the_container(job: Job, drafter: str | None) -> Iterator[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    mounts = listed_mounts(job.recipe)
    for source, _ in mounts:
        if source.is_absolute() and not os.path.exists(source):
            yield f"slurm.container.mounts names {source}, which this machine lacks; a node without it fails the job"
    keys_file = job.recipe.server.api_keys_file
    if keys_file and not comes_with_a_folder(job.recipe, job.folder, keys_file):
        yield (
            f"the container mounts {keys_file} by itself, and will keep the old keys if an editor replaces that file; "
            "add its folder to slurm.container.mounts"
        )
    cache = Path(HF_HUB_CACHE)
    has_cache = cache.is_relative_to(job.folder) or any(
        cache.is_relative_to(source) or source.is_relative_to(cache) or "huggingface" in target.parts
        for source, target in mounts
    )
    if not has_cache and (names := from_the_hub(job.recipe, drafter)):
        yield (
            f"the container does not mount the Hugging Face cache, so every run would download {' and '.join(names)} "
            f"where the other nodes cannot see it; add {cache}:{cache} to slurm.container.mounts, and export "
            f"HF_HUB_CACHE={cache}"
        )
