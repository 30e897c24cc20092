import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from triton.runtime.cache import get_cache_manager, get_dump_manager

from kimi_launch.orchestrator.node.kernel_cache.opening import open_kernel_cache
from tests.support.deployments.mounts import mounting
from tests.support.deployments.packages import require_gcc

KEY = "ab" * 32


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """With the environment that a rank gets."""
    cache = open_kernel_cache(str(tmp_path), {}, tmp_path, loads_code=True)
    for name, value in cache.environment.items():
        monkeypatch.setenv(name, value)
    return cache


@pytest.mark.triton
@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_a_recompile(cache):
    require_gcc()
    wrapper = mounting({cache.folder / "full": "size=4k"})
    command = [*wrapper, sys.executable, Path(__file__).with_name("damage_cache.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert (len(outcomes), [name for name, right in outcomes.items() if not right]) == (15, [])
    assert done.stderr.count("is damaged, and will be compiled again") == 8
    assert done.stderr.count("No space left on device") == 1


@pytest.mark.usefixtures("cache")
def test_ranks_that_write_different_bytes_at_once_leave_groups_that_are_whole():
    def compile_as(rank):
        manager = get_cache_manager(KEY)
        manager.put_group("k.json", {name: manager.put(f"rank {rank % 3}", name) for name in ("k.cubin", "k.json")})
        return [Path(path).read_text() for path in manager.get_group("k.json").values()]

    with ThreadPoolExecutor(8) as pool:
        assert all(cubin == metadata for cubin, metadata in pool.map(compile_as, range(48)))


@pytest.mark.usefixtures("cache")
def test_dumps_keep_tritons_own_layout(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path / "dump"))
    assert Path(get_dump_manager(KEY).put("text", "k.ptx")).parents[1] == tmp_path / "dump"
