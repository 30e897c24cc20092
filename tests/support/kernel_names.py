"""Tests name a Triton kernel after its operator, as in `kda_decode._decode_kernel`."""

from pathlib import Path

from kimi_launch.kernels.registry.operators import OPERATOR_PACKAGES


def folder_of(operator):
    """Returns the operator's folder, relative to kernels/."""
    return Path(*OPERATOR_PACKAGES[operator].split("."))


def operator_of(source):
    """Returns the operator to which a source file belongs, or its folder's name if it is a test's own."""
    folder = Path(source).parent
    return next((each for each in OPERATOR_PACKAGES if folder.match(str(folder_of(each)))), folder.name)


def kernel_name(kernel):
    return f"{operator_of(kernel.fn.__code__.co_filename)}.{kernel.fn.__name__}"
