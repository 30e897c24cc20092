"""This stage runs the tests that can use a GPU. Each file has a process, so that a fault stays in it."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu import ROOT
from benchmarks.gpu.results import OutOfTime, Results, Row
from benchmarks.gpu.session import Session

FOLDERS = ("tests/kernels", "tests/workers")
NO_USE_FOR_A_GPU = (
    "tests/kernels/compiler/test_compile.py",
    "tests/workers/kv_cache/test_traffic.py",
    "tests/workers/scheduler/test_suffix_automaton.py",
)
REHEARSED = "tests/kernels/mla/test_cache_rows.py"
FILE_LIMIT_S = 1800
NOTHING_COLLECTED = 5  # pytest's status for a file that skips itself


def run_tests(session: Session) -> None:
    files = [str(file.relative_to(ROOT)) for each in FOLDERS for file in sorted((ROOT / each).rglob("test_*.py"))]
    for file in files:
        if file == REHEARSED if session.rehearsing else file not in NO_USE_FOR_A_GPU:
            session.results.measure("tests", file, partial(_run, session.results, file), lambda row: row["summary"])


def _run(results: Results, file: str) -> Row:
    log = results.file.with_name("tests") / Path(file).relative_to("tests").with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file]
    paths = [str(ROOT), str(ROOT / "src"), os.environ.get("PYTHONPATH")]  # for the processes that tests start
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    began, limit = time.monotonic(), min(results.seconds_left(), FILE_LIMIT_S)
    try:
        with log.open("w") as output:
            status = subprocess.run(command, cwd=ROOT, env=env, stdout=output, stderr=output, timeout=limit).returncode
    except subprocess.TimeoutExpired:
        if limit < FILE_LIMIT_S:
            raise OutOfTime from None
        raise
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    row = {"summary": last_line, "seconds": time.monotonic() - began, "log": str(log)}
    return row if status in (0, NOTHING_COLLECTED) else row | {"error": f"{last_line}; see {log}"}
