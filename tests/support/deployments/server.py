"""Real deployments for tests, started through the real command."""

import json
import os
import re
import secrets
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.golden import text_cases

COMMAND = [sys.executable, "-m", "kimi_launch"]
START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 60
MARK = "TEST_LAUNCH_MARK"  # every process of a launch inherits this, however it was orphaned
SHORTEST = text_cases("mini-k3")["len1"]


def wait_until(condition, timeout_s=30):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.05)
    return value


def answers_correctly(url):
    """Whether a server of mini-k3 gives a golden answer."""
    request = {"prompt": SHORTEST["prompt"], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    reply = httpx.post(f"{url}/v1/completions", json=request, timeout=120, trust_env=False)
    return reply.raise_for_status().json()["choices"][0]["token_ids"] == SHORTEST["greedy"][:4]


def only_loopback():
    """Whether this is a network namespace such as isolated.sh makes."""
    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


def with_own_cache(arguments, folder):
    """A planted fault must never meet a remembered pass. Launches share one only by setting `kernels.cache_dir`."""
    if any("cache_dir" in word for word in arguments):
        return arguments
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], "--set", f"kernels.cache_dir={folder}", *arguments[end:]]


class Launch:
    """One run of `kimi-launch`, from before it is ready until after it has gone. It may also be a `join`."""

    def __init__(self, folder, arguments, env=None, wrapper=()):
        self.run_dir = folder / "run"
        self.url = self.client = None  # once ready
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        self._mark = secrets.token_hex(8)
        self._seen = set()
        arguments = list(map(str, arguments))
        if arguments[:1] != ["join"]:
            arguments = ["--port", "0", "--run-dir", self.run_dir, *with_own_cache(arguments, folder / "kernels")]
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*wrapper, *COMMAND, *arguments],
                # Without SPT_NOENV, Ray writes its processes' titles over their environment.
                env={**os.environ, **(env or {}), MARK: self._mark, "SPT_NOENV": "1"},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def logs(self):
        tails = [f"--- {log.name}\n{log.read_text()[-3000:]}" for log in sorted(self.run_dir.glob("*.log"))[:3]]
        return "\n".join([self.stderr, *tails])

    def wait_for(self, pattern):
        """The match, once stderr has one."""
        wait_until(lambda: re.search(pattern, self.stderr) or self.process.poll() is not None, START_TIMEOUT_S)
        match = re.search(pattern, self.stderr)
        assert match, self.logs()
        return match

    def wait_ready(self):
        endpoint = self.run_dir / "endpoint.json"
        wait_until(lambda: endpoint.exists() or self.process.poll() is not None, START_TIMEOUT_S)
        assert endpoint.exists(), self.logs()
        self.endpoint = json.loads(endpoint.read_text())
        self.url, ca_file = self.endpoint["url"], self.endpoint.get("ca_file")
        verify = ssl.create_default_context(cafile=ca_file) if ca_file else True
        self.client = httpx.Client(base_url=self.url, timeout=300, trust_env=False, verify=verify)
        assert self.client.get("/health").status_code == 200
        self.processes()
        return self

    def status(self):
        return self.client.get("/status").raise_for_status().json()

    def scratch(self):
        """The private Ray's temporary folder, once there is one."""

        def find():
            for child in psutil.Process(self.process.pid).children():
                if token := child.environ().get("RAY_AUTH_TOKEN_PATH"):
                    return Path(token).parent
            return None

        return wait_until(find)

    def processes(self):
        """Those of this launch that are alive: by descent, by the mark, or because they were seen before."""
        with suppress(psutil.Error):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self._mark:
                    self._seen.add(process)
        return [process for process in self._seen if is_alive(process)]

    def process_names(self):
        names = set()
        for process in self.processes():
            with suppress(psutil.Error):
                names.add(process.name())
        return names

    def running(self, *names):
        """Returns the one process whose program or script has each of these file names."""
        found = {name: [] for name in names}
        for process in self.processes():
            with suppress(psutil.Error):
                for name in {Path(word).name for word in process.cmdline()[:4]} & found.keys():
                    found[name].append(process)
        return [process for name in names for [process] in [found[name]]]

    def ray_agents(self):
        """Returns the dashboard agent and the runtime-env agent, or those of them that are alive."""
        [raylet] = self.running("raylet")
        keepers = [each for each in raylet.children() if is_alive(each) and "agent_keeper" in " ".join(each.cmdline())]
        return [agent for keeper in keepers for agent in keeper.children() if is_alive(agent)]

    def finish(self, signal_number=None):
        """The exit status, once it is known that nothing is left and no traceback was shown."""
        if signal_number is not None:
            self.process.send_signal(signal_number)
        status = self.process.wait(STOP_TIMEOUT_S if signal_number else START_TIMEOUT_S)
        assert not self.processes()
        assert status < 0 or not (self.run_dir / "endpoint.json").exists()
        assert "Traceback" not in self.stderr, self.stderr
        return status

    def close(self):
        if self.client is not None:
            self.client.close()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT_S)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextmanager
def launched(*arguments, env=None, wrapper=()):
    """`kimi-launch ARGUMENTS` on a free port, just started. Whatever the test leaves running is ended."""
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(Path(folder), arguments, env, wrapper)
        try:
            yield launch
        finally:
            launch.close()


@contextmanager
def served(recipe, *set_pairs, arguments=(), env=None):
    """A healthy server, with `.url`, `.client`, `.process` and `.status()`, that must then stop cleanly."""
    overrides = [word for pair in set_pairs for word in ("--set", pair)]
    with launched(recipe, *overrides, *arguments, env=env) as launch:
        try:
            yield launch.wait_ready()
        except BaseException:
            print(launch.logs())
            raise
        assert launch.finish(signal.SIGTERM) == 0, launch.logs()
