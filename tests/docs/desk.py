"""A folder in which to type the manual's commands, with the files that they name."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from PIL import Image

from kimi_launch.kernels.registry.tuning_file import Card, Tuning, write_tuning
from tests.orchestrator.workloads.stand_in import as_text
from tests.orchestrator.workloads.stand_in import line as trace_line
from tests.support.deployments.server import START_TIMEOUT_S, launched
from tests.support.golden import ROOT

SHOWN_ADDRESS = "127.0.0.1:8000"
CLIENT = """
import os, pathlib, time, httpx
httpx.get(os.environ["OPENAI_BASE_URL"] + "/models", trust_env=False).raise_for_status()
while not pathlib.Path(__file__).with_name("done").exists():
    time.sleep(0.1)
"""


class Desk(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "slurm").symlink_to(ROOT / "slurm")
        (folder / "client.py").write_text(CLIENT)
        (folder / "my_recipe.yaml").write_text((ROOT / "recipes/tep8_b300.yaml").read_text())
        (folder / "trace.jsonl").write_text(as_text([trace_line(0, 600, 4, [0, 1]), trace_line(100, 520, 4, [0, 2])]))
        (folder / "KEY_FILE").write_text("none")
        (folder / ".curlrc").write_text("fail\n")  # or curl would exit 0 after a 400
        Image.new("RGB", (56, 28), "teal").save(folder / "photo.png")
        (folder / "runs/gpu-benchmark").mkdir(parents=True)
        write_tuning(folder / "runs/gpu-benchmark/tuning.json", Tuning(Card("NVIDIA B200", (10, 0), "3.6.0"), {}))
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "src"),
            "CURL_HOME": str(folder),
            "no_proxy": "*",
            # A GPU recipe must stop at the same place on every machine, and never start a download.
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
        }

    @cached_property
    def demo(self):
        """The one deployment that all commands share. Its own client lasts until the desk is cleared."""
        launch = self.enter_context(launched("demo", "--", sys.executable, self.folder / "client.py"))
        self.callback(self._finish, launch.wait_ready())
        return launch

    def _finish(self, launch):
        (self.folder / "done").touch()
        assert launch.finish() == 0, launch.logs()

    def addressed(self, text):
        return text.replace(SHOWN_ADDRESS, self.demo.url.removeprefix("http://")) if SHOWN_ADDRESS in text else text

    def shell(self, line, *, status=0, typed="", cwd=None):
        """Stdout and stderr together."""
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", self.addressed(line)],
            cwd=cwd or self.folder,
            env=self.environment,
            input=typed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=START_TIMEOUT_S,
        )
        assert done.returncode == status, f"{line}\n{done.stdout}"
        return done.stdout
