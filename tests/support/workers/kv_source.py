"""A prefill rank's KV server with no model, in a process of its own."""

import multiprocessing
import os
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from kimi_launch.workers.kv_connector.server import KVServer
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from tests.support.workers.ranks import DEADLINE_S


def filled_cache(settings, sizes, seed):
    cache, generator = KVCacheTensors(settings, sizes, torch.device("cpu")), torch.Generator().manual_seed(seed)
    for array in cache.flat_views():
        array.random_(256, generator=generator)
    return cache


def _serve(settings, sizes, seed, environment, infos):
    os.environ.update(environment)  # a fork has the environment of the first test that made one
    server = KVServer(settings, sizes, filled_cache(settings, sizes, seed).flat_views(), "127.0.0.1")
    infos.put(server.info)
    while True:
        signal.pause()


@contextmanager
def running_source(settings, sizes, seed):
    """Yields its process and its `KVServerInfo`. It serves `filled_cache`."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_serve, args=(settings, sizes, seed, dict(os.environ), infos := context.Queue()))
    process.start()
    try:
        yield process, infos.get(timeout=DEADLINE_S)
    finally:
        kill(process)


def kill(process):
    process.kill()
    process.join()


def thread_states(process):
    """Returns Linux's letter for the state of each of its threads. A bare GPU box has no psutil."""
    return {stat.read_text().rpartition(") ")[2][0] for stat in Path(f"/proc/{process.pid}/task").glob("*/stat")}


def suspend(process):
    """Returns once all of its threads have stopped."""
    os.kill(process.pid, signal.SIGSTOP)
    while thread_states(process) != {"T"}:
        time.sleep(0.01)
