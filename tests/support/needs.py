"""For tests that need a program or a privilege that a developer's machine may lack."""

import os

import pytest

STRICT = "KIMI_LAUNCH_TEST_EVERYTHING"  # .ci/run sets it


def skip_or_fail(reason):
    __tracebackhide__ = True
    if STRICT in os.environ:
        pytest.fail(f"{reason}; {STRICT} is set, so this test may not be skipped", pytrace=False)
    pytest.skip(reason)
