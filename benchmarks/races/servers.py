"""This module starts the two servers, each with all of the machine's cores."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
import psutil
import yaml

from common.light_client import PATIENCE_S
from kimi_launch import launch
from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.utils.http_client import ServerClient
from kimi_launch.workers.spec.errors import LaunchError

BATCH = 16  # Each server runs this many requests at once.


class Server(NamedTuple):
    """A server listens at this address."""

    address: tuple[str, int]
    api_key: str | None = None
    processes: Sequence[psutil.Process] = ()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the processes for some seconds. Even an idle Ray takes about 5% from another server's speed."""
        try:
            for process in self.processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in self.processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def client(self) -> closing[ServerClient]:
        host, port = self.address
        return closing(ServerClient(httpx.URL(scheme="http", host=host, port=port), self.api_key, PATIENCE_S))


@contextmanager
def deployment(checkpoint: Path, context_tokens: int, kv_cache_config: Mapping[str, Any]) -> Iterator[Server]:
    recipe = {
        "model": str(checkpoint.resolve()),
        "cluster": {"gpu": "cpu"},
        "dtype": "bfloat16",
        "max_batch_size": BATCH,
        "max_num_tokens": 512,
        "max_seq_len": context_tokens,
        "kv_cache_config": kv_cache_config,
    }
    others = set(psutil.Process().children(recursive=True))
    with TemporaryDirectory() as folder:
        (path := Path(folder) / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        with launch(path, port=0, quiet=True) as launched:
            url = urlsplit(launched.local_url)
            processes = [each for each in psutil.Process().children(recursive=True) if each not in others]
            yield Server((url.hostname or "", url.port or 0), launched.api_key, processes)


class LlamaCpp(NamedTuple):
    """This is a build of llama.cpp's server with a model, and with the user's options, which have the last word."""

    program: Path
    gguf: Path
    user_options: Sequence[str]

    @contextmanager
    def serve(self, context_tokens: int, options: str) -> Iterator[Server]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            server = Server(probe.getsockname())
        host, port = server.address
        common = f"--host {host} --port {port} --threads {usable_cores()} --parallel {BATCH} --log-verbosity 1"
        sized = f"{common} --ctx-size {BATCH * context_tokens} {options}"
        command = [self.program.resolve(), "--model", self.gguf, *sized.split(), *self.user_options]
        with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                if not _becomes_healthy(server, process):
                    log.seek(0)
                    sys.exit(f"llama.cpp's server did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                yield server
            finally:
                process.terminate()


def _becomes_healthy(server: Server, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + PATIENCE_S
    with server.client() as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(LaunchError):
                client.get("/health")
                return True
            time.sleep(0.1)
    return False
