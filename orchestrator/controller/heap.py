"""This module keeps the controller's memory from growing with its threads, and its garbage collections short."""

import ctypes
import gc

_M_ARENA_MAX = -8
_ARENAS = 2
# A step's outputs are freed before they reach the first threshold. At Python's 700 they would outlive several young
# collections, and so bring on full ones. Those come as often as with Python's thresholds, for objects that stay.
_GC_THRESHOLDS = (20_000, 1, 1)


def share_heaps_between_threads() -> None:
    """Call it before any thread starts. Child processes are not affected.

    glibc gives threads their own heaps, up to eight for each core, and each keeps the most that it ever held. Requests
    are prepared by whichever thread is idle, so every heap would in time grow to the size of the largest request.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, _ARENAS)


def tune_garbage_collector() -> None:
    """Call it before serving. A full collection holds every stream, and would else visit all that was imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
