"""For tests that need a program or a privilege that a developer's machine may lack."""

import os
from importlib.util import find_spec

import pytest

STRICT = "KIMI_LAUNCH_TEST_EVERYTHING"  # .ci/run sets it


def skip_or_fail(reason):
    __tracebackhide__ = True
    if STRICT in os.environ:
        pytest.fail(f"{reason}; {STRICT} is set, so this test may not be skipped", pytrace=False)
    pytest.skip(reason)


def need_nixl():
    if not find_spec("nixl"):
        skip_or_fail("NIXL is not installed")
