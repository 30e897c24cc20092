"""What each marker does. pyproject.toml says what each means."""

import gc
import os
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    # A thread that spins while it waits would take another worker's core, here or in a process that a test starts.
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

_LEAN_RAY = Path(__file__).parent / "support" / "lean_ray"
_IMPLIED_MARKERS = {"whole_ray": "ray", "ray": "slow", "slurm": "slow", "browser": "slow", "numba": "slow"}


def pytest_addoption(parser):
    parser.addoption("--numba", action="store_true", help="let every test's CPU ranks use Numba")


def pytest_configure(config):
    if config.getoption("dist", "no") not in ("no", "loadgroup"):
        raise pytest.UsageError("several workers need --dist loadgroup, or they would start deployments all at once")
    if not torch.cuda.is_available():
        from tests.support.interpreter.launch import check_every_launch  # late: it imports Triton

        check_every_launch()


def pytest_itemcollected(item):
    for marker, implied in _IMPLIED_MARKERS.items():
        if item.get_closest_marker(marker):
            item.add_marker(implied)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Splits the tests into lanes, each of which one worker runs in order.

    All tests that start Ray share a lane, so no deployment ever starts beside sixteen ranks. Each file's other tests
    are a lane too, and keep their shared fixtures. The long lanes go first, so that the workers end together.
    """
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    lanes = defaultdict(list)
    for item in items:
        name = "ray" if item.get_closest_marker("ray") else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(name))
        lanes[name].append(item)
    items[:] = [item for lane in sorted(lanes.values(), key=_turn) for item in lane]


def _turn(lane):
    markers = {marker.name for item in lane for marker in item.iter_markers()}
    longest_first = [{"ray"}, {"slow", "triton"}, {"slow"}, set()]
    return next(turn for turn, wanted in enumerate(longest_first) if wanted <= markers)


def pytest_runtest_setup(item):
    if item.get_closest_marker("numba") and (torch.cuda.is_available() or not find_spec("numba")):
        pytest.skip("it is for a CPU with Numba")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk through torch and all the tests again


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report whatever is left at exit as a leak


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Sets the environment here, since a fixture would come after those that a module shares."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("ray"):
            # `ray.init` imports this hook, in whichever process calls it, and the error then names the way out.
            patch.setenv("RAY_RUNTIME_ENV_HOOK", "this_test_needs_the_ray_marker.hook")
        elif not item.get_closest_marker("whole_ray"):
            patch.setenv("PYTHONPATH", str(_LEAN_RAY), prepend=os.pathsep)
        # Else each of hundreds of ranks would compile and check the kernels.
        uses_numba = item.get_closest_marker("numba") or item.config.getoption("numba", False)
        patch.setenv("NUMBA_DISABLE_JIT", "0" if uses_numba else "1")
        return (yield)
