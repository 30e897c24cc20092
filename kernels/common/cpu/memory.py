"""A large model on a CPU gives these hints to Linux and its C library. Where they are refused, it runs slower."""

import ctypes
import mmap
import sys
from functools import cache

from torch import Tensor

HUGE_PAGE_BYTES = 2**21
_MADV_COLLAPSE = 25  # since Linux 6.1; before it, huge pages arrive in the background
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT_BYTES = 32 * 2**20  # the most that glibc allows
_KEPT_BYTES = 256 * 2**20


def use_huge_pages(tensor: Tensor) -> None:
    """Asks for huge pages, since the processor's prefetcher stops at the end of each page."""
    if sys.platform == "linux" and tensor.nbytes >= HUGE_PAGE_BYTES:
        lead = tensor.data_ptr() % mmap.PAGESIZE
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(tensor.data_ptr() - lead), ctypes.c_size_t(tensor.nbytes + lead), advice
            )


@cache
def keep_freed_memory() -> None:
    """Stops glibc from handing back a prefill's temporaries, which the next layer would fault in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
