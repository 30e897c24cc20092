import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kimi_launch.orchestrator.node.kernel_cache import flashinfer_cache, opening
from tests.support.deployments.mounts import mounting
from tests.support.needs import skip_or_fail

OWN = f"kimi-launch-{os.getuid()}"
STRANGER = 4242

OPEN = """
import json, sys
from pathlib import Path
from kimi_launch.orchestrator.node.kernel_cache import opening

opening.DEFAULT_PARENT, named, temporary = map(Path, sys.argv[1:])
caches = [opening.open_kernel_cache(each, {}, temporary, loads_code=True) for each in (None, str(named))]
print(json.dumps([[str(cache.folder.parent), *cache.warnings] for cache in caches]))
"""


@pytest.fixture
def open_cache(tmp_path):
    (tmp_path / "temporary").mkdir(mode=0o700)

    def open_cache(cache_dir, **cluster_env):
        named = cache_dir and str(cache_dir)
        return opening.open_kernel_cache(named, cluster_env, tmp_path / "temporary", loads_code=True)

    return open_cache


def mode(path):
    return path.stat().st_mode & 0o7777


def made(path, permissions=0o700):
    path.mkdir(parents=True)
    path.chmod(permissions)
    return path


def linked(path, target):
    path.symlink_to(target)
    return path


def given_away(path):
    try:
        os.chown(path, STRANGER, STRANGER, follow_symlinks=False)
    except OSError:
        skip_or_fail("needs root, to give a file to another user")
    return path


def test_by_default_it_is_a_closed_folder_that_the_next_launch_finds(open_cache, tmp_path, monkeypatch):
    assert Path("/var/tmp") == opening.DEFAULT_PARENT
    monkeypatch.setattr(opening, "DEFAULT_PARENT", shared := made(tmp_path / "var-tmp", 0o1777))
    cache = open_cache(None)
    assert (cache.folder.parent, mode(cache.folder), cache.warnings) == (shared, 0o700, ())
    folders = [Path(value) for name, value in cache.environment.items() if name != "TRITON_CACHE_MANAGER"]
    assert [folder.parent for folder in folders] == [cache.folder] * 5
    assert open_cache(None) == cache


def test_a_folder_that_holds_other_things_is_left_as_it_is(open_cache, tmp_path):
    home = made(tmp_path / "home", 0o755)
    (home / "triton").write_text("the user's notes")
    cache = open_cache(linked(tmp_path / "link", home))
    assert (cache.folder.parent, mode(cache.folder), mode(home), cache.warnings) == (home, 0o700, 0o755, ())
    assert {path.name for path in home.iterdir()} == {"triton", cache.folder.name}


def test_missing_folders_are_made_closed_and_a_readable_cache_is_closed_again(open_cache, tmp_path):
    folder = open_cache(tmp_path / "a" / "b").folder
    assert mode(tmp_path / "a") == mode(tmp_path / "a" / "b") == 0o700
    folder.chmod(0o755)
    assert (open_cache(tmp_path / "a" / "b").folder, mode(folder)) == (folder, 0o700)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda at: at.touch(), "Not a directory"),
        (lambda at: made(at, 0o777), "no sticky bit"),
        (lambda at: made(at, 0o775), "no sticky bit"),
        (lambda at: given_away(made(at, 0o1777)), "belongs to another user"),
        (lambda at: given_away(linked(at, made(at.with_name("mine")))), "belongs to another user"),
        (lambda at: linked(at, made(made(at.with_name("open"), 0o777) / "mine")), "no sticky bit"),
        (lambda at: linked(at, at), "Too many levels"),
        (lambda at: (made(at) / OWN).touch(), "is a file"),
        (lambda at: linked(made(at) / OWN, made(at.with_name("mine"))), "is a link"),
        (lambda at: given_away(made(made(at, 0o1777) / OWN)), "belongs to another user"),
        (lambda at: made(made(at) / OWN, 0o1777), "should be removed"),
        (lambda at: (made(made(at) / OWN) / "triton").touch(), "File exists"),
    ],
)
def test_a_folder_that_is_unsafe_or_unusable_gives_way_to_a_private_one(open_cache, tmp_path, spoil, reason):
    spoil(named := tmp_path / "named")
    cache = open_cache(named)
    (warning,) = cache.warnings
    assert all(part in warning for part in (str(named), reason, "kernels.cache_dir"))
    assert (cache.folder.parent, mode(cache.folder)) == (tmp_path / "temporary", 0o700)
    assert cache.triton_folder.parent == cache.folder


def test_a_temporary_folder_whose_name_is_taken_gets_another(open_cache, tmp_path):
    (tmp_path / "temporary" / OWN).touch()
    cache = open_cache(tmp_path / "temporary")
    assert (cache.folder.parent, mode(cache.folder), len(cache.warnings)) == (tmp_path / "temporary", 0o700, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason", "named_is_kept"),
    [("ro", "Read-only file system", False), ("nr_inodes=3", "No space left", False), ("noexec", "noexec", True)],
)
def test_real_mounts_that_cannot_hold_a_cache(tmp_path, options, reason, named_is_kept):
    default, named, temporary = tmp_path / "default", tmp_path / "named", made(tmp_path / "temporary")
    command = [*mounting({default: options, named: options}), sys.executable, "-c", OPEN, default, named, temporary]
    by_default, as_named = json.loads(subprocess.check_output(command))
    assert (by_default[0], reason in by_default[1]) == (str(temporary), True)
    assert as_named[0] == str(named if named_is_kept else temporary)


def test_folders_in_cluster_env_win_unless_they_cannot_be_written(open_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_PATH", "/only/inherited")
    monkeypatch.setenv("TRITON_CACHE_MANAGER", "site:Manager")
    (file := tmp_path / "file").touch()
    cache = open_cache(tmp_path, TRITON_CACHE_DIR=str(tmp_path / "kept"), FLASHINFER_WORKSPACE_BASE=str(file))
    assert (cache.triton_folder, cache.environment["TRITON_CACHE_MANAGER"]) == (tmp_path / "kept", "site:Manager")
    assert cache.environment["CUDA_CACHE_PATH"] == str(cache.folder / "cuda")
    assert cache.environment["FLASHINFER_WORKSPACE_BASE"] == str(cache.flashinfer_folder)
    (warning,) = cache.warnings
    assert warning.startswith("FLASHINFER_WORKSPACE_BASE in cluster.env cannot be written")


def test_flashinfers_objects_are_discarded_if_they_have_changed_since_a_start(tmp_path):
    module = made(tmp_path / "cached_ops" / "mla")
    for name in ("whole.o", "garbled.o", "cut.so"):
        (module / name).write_bytes(b"\x7fELF code")
    flashinfer_cache.record_checksums(tmp_path)
    (module / "garbled.o").write_bytes(b"\x7fELF cade")
    (module / "cut.so").write_bytes(b"\x7fELF")
    (module / "new.o").write_bytes(b"\x7fELF")
    flashinfer_cache.discard_damaged(tmp_path)
    assert {path.name for path in module.iterdir()} == {"whole.o", "whole.o.sha256", "new.o"}
