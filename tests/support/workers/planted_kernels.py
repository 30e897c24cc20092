"""Stands in for a GPU's kernels with torch's own, so that faults can be planted in them and checked quickly."""

import inspect
from contextlib import contextmanager
from unittest.mock import patch

from kimi_launch.kernels import suite
from kimi_launch.workers.startup import kernel_choice


@contextmanager
def planted(**variants):
    """A variant, by operator, is an exception for the import, or is called with torch's version and its arguments.

    It replaces the Triton kernel; a dictionary of them gives one for each backend.
    """
    load_kernel = suite.load_kernel

    def load(operator, backend, device):
        honest, variant = load_kernel(operator, "torch", device), variants.get(operator)
        variant = (variant if isinstance(variant, dict) else {"triton": variant}).get(backend)
        if isinstance(variant, Exception):
            raise variant
        if variant is None:
            return honest

        def kernel(*args, **kwargs):
            return variant(honest, **inspect.signature(honest).bind(*args, **kwargs).arguments)

        kernel.__module__ = f"{operator}.{backend.replace('-', '_')}_impl"
        return kernel

    with patch.object(suite, "load_kernel", load), patch.object(kernel_choice, "load_kernel", load):
        yield


def honestly(honest, **arguments):
    return honest(**arguments)


def negated(honest, **arguments):
    result = honest(**arguments)
    return (-result[0], *result[1:]) if isinstance(result, tuple) else -result


def uncompilable(honest, **arguments):
    raise RuntimeError("out of shared memory")
