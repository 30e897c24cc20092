"""Records a release: `python -m tests.release.record COMMIT [PART ...]`, under tests/support/isolated.sh.

The commit is exported to a temporary folder, and its own code writes everything that is stored.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
JOB = "tep16_b200 --account lab --partition gpus --qos high --time 90 --set max_batch_size=32"
CONTAINER = "--set slurm.container.image=kimi.sqsh --set slurm.setup=true"


def run(tree, *arguments):
    """Runs Python in the exported tree, with as little of this machine's environment as will do."""
    env = {"PATH": os.environ["PATH"], "HOME": str(tree), "PYTHONPATH": str(tree / "src"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=tree, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def offline(tree, out):
    run(tree, "-m", "tests.release.offline", out)


def serving(tree, out):
    run(tree, "-m", "tests.release.serving", out)
    for log in (out / "run").glob("*.log"):
        log.write_text("")  # a log's name is public, and its text is about the machine


def jobs(tree, out):
    for name, words in {"job.sbatch": f"{JOB} -- true --limit 2", "container-job.sbatch": f"{JOB} {CONTAINER}"}.items():
        (out / name).write_text(run(tree, "-m", "kimi_launch", "sbatch", *words.split()))


def doctor(tree, out):
    report = json.loads(run(tree, "-m", "kimi_launch", "doctor", "--json"))
    report["machine"] |= {"system": "Linux", "cpu": "a CPU"}
    (out / "doctor.json").write_text(json.dumps(report, indent=2) + "\n")


def gpu_benchmark(tree, out):
    rehearsal = ["-m", "benchmarks.gpu", "--rehearse", "--deployments", "TEP16", "--out", "rehearsal"]
    file = tree / "rehearsal" / "results.json"
    run(tree, *rehearsal, "--", "kernels", "layers", "tune")
    results = json.loads(file.read_text())
    (out / "results.json").write_text(json.dumps(results, separators=(",", ":")) + "\n")

    # The tuner saves only what beat a default. It is told that every trial did, and so saves every key.
    for row in results["stages"]["tune"].values():
        row["config"] = row["trials"][0]["config"]
    file.write_text(json.dumps(results))
    run(tree, *rehearsal, "--operators", "kda_decode", "--", "tune")
    shutil.copy(file.with_name("tuning.json"), out)


PARTS = {part.__name__: part for part in (offline, serving, jobs, doctor, gpu_benchmark)}


def without_this_machine(text, tree):
    text = text.replace(sys.executable, "/usr/bin/python3").replace(str(tree), "/home/user")
    return re.sub(re.escape(tempfile.gettempdir()) + r"/[\w.-]+", "/scratch", text)


def record(commit, parts):
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder).resolve()
        archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        shutil.copytree(HERE, tree / "tests" / "release", dirs_exist_ok=True)
        (out := tree / "recorded").mkdir()
        for part in parts:
            print(f"recording {part}", flush=True)
            PARTS[part](tree, out)
        for file in filter(Path.is_file, out.rglob("*")):
            stored = HERE / commit / file.relative_to(out)
            stored.parent.mkdir(parents=True, exist_ok=True)
            stored.write_text(without_this_machine(file.read_text(), tree))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.release.record", description=__doc__)
    parser.add_argument("commit", help="its short hash or its tag, which names the folder")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    record(arguments.commit, arguments.parts or PARTS)
