"""Numba is optional. This module says whether a node has it, and imports none of it."""

import os
from importlib.util import find_spec

HOW_TO_INSTALL = "pip install 'kimi-launch[numba]'"


def numba_absence() -> str | None:
    """Returns why this node does without Numba, or None."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return "NUMBA_DISABLE_JIT turns Numba off"
    if not (find_spec("numba") and find_spec("llvmlite")):
        return f"Numba is not installed; on every node, run: {HOW_TO_INSTALL}"
    return None
