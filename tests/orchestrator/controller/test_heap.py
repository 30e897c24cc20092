import os
import platform
import subprocess
import sys

import pytest

THREADS = 6
PROGRAM = f"""
import ctypes, sys, threading
from kimi_launch.orchestrator.controller import heap

if sys.argv[1] == "shared":
    heap.share_heaps_between_threads()
together = threading.Barrier({THREADS})

def allocate():
    held = bytearray(10_000)
    together.wait()

threads = [threading.Thread(target=allocate) for _ in range({THREADS})]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def heaps(mode):
    environment = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    command = [sys.executable, "-c", PROGRAM, mode]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr.count("Arena ")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heaps are glibc's")
def test_threads_share_two_heaps_where_each_would_have_its_own():
    assert heaps("left alone") > THREADS
    assert heaps("shared") == 2
