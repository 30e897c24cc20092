import resource

import pytest

from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.workers.spec.errors import LaunchError


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("endpoint.json", lambda folder: folder.write_endpoint(url="a")),
        ("ray_token", lambda folder: folder.invite("a", "b")),
    ],
)
def test_a_run_folder_that_takes_no_more_bytes_gives_one_line(tmp_path, name, write):
    folder, limits = RunFolder(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        folder.report_join_failure("a", "it must not hide this failure")
        with pytest.raises(LaunchError, match=rf"^cannot write \S+/{name}: File too large; .*--run-dir$"):
            write(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / name).exists()
