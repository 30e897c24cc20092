import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # a thread that spins while it waits would take the other worker's core

# Slow tests that start no Ray, or one small deployment at a time: enough of those to keep both workers busy.
_SECOND_LANE = (
    "tests/e2e/test_chat_serving.py",
    "tests/e2e/test_drafting_serving.py",
    "tests/e2e/test_image_serving.py",
    "tests/kernels",
    "tests/workers",
    "tests/training",
    "tests/matrix",
    "tests/test_gpu_benchmark.py",
    "tests/test_packaging.py",
    "tests/e2e/test_lifecycle_refusals.py",
    "tests/orchestrator/chat",
    "tests/orchestrator/cli",
    "tests/orchestrator/preflight/test_drafters.py",
    "tests/orchestrator/preflight/test_prediction.py",
    "tests/orchestrator/preflight/test_random_recipes.py",
    "tests/orchestrator/server",
    "tests/orchestrator/cluster/test_transport.py",
    "tests/orchestrator/controller/test_publisher.py",
    "tests/orchestrator/monitoring/test_page.py",
    "tests/orchestrator/monitoring/test_status_command.py",
)


def pytest_configure():
    if not torch.cuda.is_available():
        from tests.support.interpreter.launch import check_every_launch  # late: it imports Triton

        check_every_launch()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With several workers, large deployments still run one at a time, and a file keeps its shared fixtures."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            file = item.nodeid.partition("::")[0]
            deploys = item.get_closest_marker("slow") and not file.startswith(_SECOND_LANE)
            item.add_marker(pytest.mark.xdist_group("deployments" if deploys else file))
