"""How far each kind of command in the manual is run, and why no further."""

import re
import shlex
import tomllib
from collections.abc import Callable
from typing import NamedTuple

import typer
from packaging.requirements import Requirement

from kimi_launch.orchestrator.cli import app, with_default_command
from tests.support.golden import ROOT

PYTHON = r"(tests/support/isolated\.sh )?(\.venv/bin/)?python "


def in_full(desk, command):
    refused = command.output is not None and "\nrefused: " in command.output
    output = desk.shell(command.line, status=int(refused), typed="Hello\n")
    assert output.strip()
    if command.output is not None:
        assert shows(command.output, output), output


def shows(shown, output):
    """A line `...` stands for any lines."""
    return re.fullmatch("(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown))), output) is not None


def as_the_shared_demo(desk, command):
    if command.line == "make demo":
        steps = desk.shell("make --no-print-directory --dry-run demo ARGS=", cwd=ROOT)  # not those of `make test`
        assert steps.rstrip().endswith("/kimi-launch demo")
    desk.demo.wait_for(r"(?s)curl .*answers +kimi-launch checks a recipe")


def with_few_requests(desk, command):
    desk.shell(f"{command.line} --requests 1 --output-tokens 4")


def for_a_moment(desk, command):
    desk.shell(f"{command.line} --max-warm-up 0 --duration 0.5")


def until_it_needs_gpus(desk, command):
    """The launcher looks for GPUs only once preflight has passed."""
    line = re.sub(r"^sbatch( --\S+)*", "SLURM_JOB_ID=1 bash", command.line)
    assert "and this machine has no GPU" in desk.shell(line, status=1)


def printed_as_a_job(desk, command):
    arguments_parsed(desk, command)
    desk.shell(f"{command.line.replace(' --submit', '')} > job.sbatch && bash -n job.sbatch")
    assert "#SBATCH --nodes=" in (desk.folder / "job.sbatch").read_text()


def with_dummy_weights(desk, command):
    assert "no weights to fetch" in desk.shell(f"{command.line} --set load_format=dummy")


def arguments_parsed(desk, command):
    name, *arguments = with_default_command(shlex.split(command.line)[1:])
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


def recipe_checked(desk, command):
    given = arguments_parsed(desk, command)
    if given["recipe"]:
        overrides = [f"--set={pair}" for pair in given["overrides"] or ()]
        desk.shell(shlex.join(["kimi-launch", "check", given["recipe"], *overrides]))


def as_a_dry_run(desk, command):
    desk.shell(command.line.replace("make", "make --dry-run", 1), cwd=ROOT)


def requirement_read(desk, command):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for word in shlex.split(command.line)[2:]:
        requirement = Requirement(re.sub(r"^\.", "kimi-launch", word))
        assert requirement.name != "kimi-launch" or requirement.extras <= extras.keys()


class Way(NamedTuple):
    pattern: str  # of a line's start; the first that matches counts
    run: Callable | None  # None: not by `test_a_command_works`
    why_not_in_full: str | None = None


SCRIPTS = Way(PYTHON, None, "benchmarks, training and long tests need time or a GPU; their own parsers read them")
WAYS = [
    Way(r"kimi-launch demo --port 0 -- python client\.py$", as_the_shared_demo),
    Way(r"(make|kimi-launch) demo$", as_the_shared_demo, "the line above stands for it, to save a deployment"),
    Way(r"kimi-launch plan .*--agents ", arguments_parsed, "it simulates for minutes; see test_search.py"),
    Way(r"kimi-launch (check|convert|plan|status) |curl |(echo \w+ \| )?kimi-launch chat ", in_full),
    Way(r"kimi-launch (bench|simulate) .*--trace ", in_full),
    Way(r"kimi-launch (bench|simulate) .*--agents ", for_a_moment, "it would warm up, and then measure for minutes"),
    Way(r"kimi-launch bench ", with_few_requests, "the whole sweep would take most of a minute"),
    Way(r"kimi-launch (k31_)?[dt]ep\d+_", until_it_needs_gpus, "it needs GPUs"),
    Way(r"sbatch ", until_it_needs_gpus, "it needs a cluster, so bash runs the script; see test_real_jobs.py"),
    Way(r"kimi-launch sbatch .*--submit", printed_as_a_job, "it needs a cluster; see test_real_jobs.py"),
    Way(r"kimi-launch sbatch ", printed_as_a_job),
    Way(r"kimi-launch fetch ", with_dummy_weights, "it downloads K3; see test_fetch_command.py"),
    Way(r"kimi-launch join ", arguments_parsed, "it needs a launch on another node; see test_lifecycle_nodes.py"),
    Way(r"kimi-launch restart ", arguments_parsed, "it needs several instances; see test_fleet.py"),
    Way(r"kimi-launch rehearse ", recipe_checked, "it starts eight ranks; see test_rehearsal.py"),
    Way(r"kimi-launch doctor\b", recipe_checked, "it interprets every kernel; see test_doctor_command.py"),
    Way(r"kimi-launch calibrate ", recipe_checked, "it takes a minute; see test_calibrate_command.py"),
    Way(r"make docs$", None, "it writes to the checkout; test_reference.py runs it on a copy"),
    Way(r"make ", as_a_dry_run, "it installs packages, or runs the linters or these tests"),
    Way(r"(\.venv/bin/)?pip install ", requirement_read, "it needs the network, and changes the environment"),
    Way(r"flashinfer download-kernels$", None, "it is FlashInfer's own, and needs the network"),
    Way(r"export \w+=|(claude|codex|opencode)$", None, "it needs the real agents; `make test-agents` runs these lines"),
    SCRIPTS,
]


def way_of(command):
    return next((way for way in WAYS if re.match(way.pattern, command.line)), None)
