"""Runs the real Claude Code, Codex and opencode, with their default prompts and tools, against a deployment of nano-k3.

`make test-agents` installs them, and runs this with only loopback. Exit status: 0 all passed, 1 some did not.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.agents.trials import CONTEXT, PAGE, TRIALS
from tests.support.deployments.server import only_loopback, served

SCRIPTED = Path(__file__).parent / "scripted"


def parse():
    parser = argparse.ArgumentParser("python -m tests.agents", description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds the agents' commands")
    parser.add_argument("--only", choices=sorted({kind.program for kind, _ in TRIALS}), help="try one agent")
    return parser.parse_args()


def passes(trial, agent):
    print(f"{agent.name} {agent.version()}: {trial.__name__.replace('_', ' ')}", flush=True)
    began = time.monotonic()
    try:
        figures = trial(agent)
    except (AssertionError, subprocess.TimeoutExpired) as error:
        print(f"  FAILED: {str(error)[:500]} ... {str(error)[-3000:]}", flush=True)
        return False
    print(f"  passed in {time.monotonic() - began:.0f} s: {figures}", flush=True)
    return True


def run(programs, trials, scratch):
    """Returns how many trials failed."""
    key, key_file = secrets.token_hex(16), scratch / "key"
    key_file.write_text(key)
    recipe = [f"max_seq_len={CONTEXT}", f"kv_cache_config.tokens_per_block={PAGE}", f"server.api_key_file={key_file}"]
    path = os.pathsep.join(filter(None, [str(SCRIPTED), os.environ.get("PYTHONPATH")]))
    print("starting nano-k3 on two CPU ranks", flush=True)
    with served("demo", *recipe, env={"PYTHONPATH": path}) as server:
        return sum(
            not passes(trial, kind(programs, scratch / str(number), url=server.url, key=key, context=CONTEXT))
            for number, (kind, trial) in enumerate(trials)
        )


if __name__ == "__main__":
    arguments = parse()
    trials = [(kind, trial) for kind, trial in TRIALS if arguments.only in (None, kind.program)]
    if missing := sorted({kind.program for kind, _ in trials if not (arguments.programs / kind.program).exists()}):
        sys.exit(f"{arguments.programs} lacks {', '.join(missing)}; `make test-agents` installs them")
    if not only_loopback():
        sys.exit("the agents could reach the network; run this under tests/support/isolated.sh, where `unshare` works")
    with tempfile.TemporaryDirectory(prefix="kimi-agents-") as scratch:
        failed = run(arguments.programs.absolute(), trials, Path(scratch))
    print(f"{len(trials) - failed} of {len(trials)} passed")
    sys.exit(bool(failed))
