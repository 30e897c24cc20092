"""Which of a model's files count as changed, and how a restart waits for those that are away."""

import asyncio
import json
import os
import random
import re
import shutil
from dataclasses import replace

import pytest

from kimi_launch.orchestrator.controller.group.model_files import FilesAway, FilesChanged, ModelFiles, wait_for_files
from kimi_launch.orchestrator.node import fingerprints
from kimi_launch.orchestrator.node.fingerprints import take_fingerprints
from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.orchestrator.utils.clock import loop_time
from tests.orchestrator.cluster.settings import dep_settings

INDEX = {"weight_map": {"lm_head.weight": "small.safetensors", "model.norm.weight": "large.safetensors"}}
CONTENTS = {
    "model/model.safetensors.index.json": json.dumps(INDEX).encode(),
    "model/config.json": b"{}",
    "model/small.safetensors": random.Random(0).randbytes(2**18),
    "model/large.safetensors": random.Random(1).randbytes(2**20),
    "drafter/config.json": b"{}",
    "drafter/model.safetensors": b"weights",
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "WHOLE_SHARDS_BYTES", 2**20)
    for name, content in CONTENTS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (1, 1))
    settings = replace(dep_settings(1), checkpoint=tmp_path / "model")
    object.__setattr__(settings, "drafter_checkpoint", tmp_path / "drafter")
    return ModelFiles(settings)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", CONTENTS)
def test_a_changed_file_is_named_even_with_its_size_and_time_kept(files, tmp_path, name):
    flip(tmp_path / name, -1)
    os.utime(tmp_path / name, (1, 1))
    with pytest.raises(FilesChanged, match=f"^{re.escape(str(tmp_path / name))} has changed since the launch began\n"):
        asyncio.run(files.check_here())


def test_a_change_between_a_large_shard_s_samples_shows_in_its_time(files, tmp_path):
    flip(tmp_path / "model/large.safetensors", 2**16)
    with pytest.raises(FilesChanged, match=r"large\.safetensors has changed"):
        asyncio.run(files.check_here())


def test_a_move_a_copy_that_keeps_times_and_a_rewritten_small_file_change_nothing(files, tmp_path):
    (tmp_path / "model").rename(tmp_path / "away")
    with pytest.raises(FilesAway, match="No such file or directory; likewise 3 more"):
        asyncio.run(files.check_here())
    shutil.copytree(tmp_path / "away", tmp_path / "model")
    for name in "model/config.json", "model/small.safetensors":
        (tmp_path / name).write_bytes(CONTENTS[name])
    asyncio.run(files.check_here())


def test_a_node_s_own_copy_may_have_other_times_but_no_other_content(files, tmp_path):
    shard = tmp_path / "model/large.safetensors"
    shard.touch()
    files.check_node("a", take_fingerprints(files.paths))
    os.utime(shard, (2, 2))
    with pytest.raises(FilesChanged, match=r"large\.safetensors on node a has changed"):
        files.check_node("a", take_fingerprints(files.paths))
    os.truncate(shard, 2**20 - 1)
    with pytest.raises(FilesChanged, match=r"large\.safetensors on node b is not the launcher's file"):
        files.check_node("b", take_fingerprints(files.paths))
    shard.unlink()
    with pytest.raises(FilesAway, match=r"cannot read .*large\.safetensors on node b.*same path"):
        files.check_node("b", take_fingerprints(files.paths))


def waited(*outcomes):
    """Returns when each check came, and what was said."""

    async def check():
        times.append(loop_time())
        if outcome := next(remaining):
            raise outcome

    times, said, remaining = [], [], iter(outcomes)
    run_simulated(wait_for_files(check, said.append))
    return times, said


def test_a_restart_looks_for_its_files_less_and_less_often():
    times, said = waited(*[FilesAway("cannot read a")] * 6, None)
    assert times == [0, 1, 3, 7, 15, 25, 35]
    assert said[0] == "the restart waits for the model's files: cannot read a"
    assert "are back" in said[-1]


def test_a_file_that_is_being_copied_back_is_waited_for_and_one_that_differs_is_not():
    half, more = FilesChanged("a", {"a": 1}), FilesChanged("a", {"a": 2})
    assert len(waited(FilesAway("a"), half, more, None)[0]) == 4
    for outcomes in [half], [FilesAway("a"), half, half]:
        with pytest.raises(FilesChanged):
            waited(*outcomes, None)
