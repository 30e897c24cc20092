"""FlashInfer's own Python code, read from its wheel, on a pretended GPU whose kernels the caller does in torch."""

import os
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

from tests.support.needs import skip_or_fail

SOURCES = Path(__file__).parents[3] / ".venv" / "sources"
B200 = SimpleNamespace(major=10, minor=0, multi_processor_count=148, name="NVIDIA B200")
H200 = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="NVIDIA H200")
NATIVE = ("cuda", "cutlass", "pynvml", "tvm_ffi")
# Left empty, since they would import every other operator.
SKIPPED_INITS = ("", "cute_dsl", "cute_dsl/attention", "fused_moe", "gdn_kernels")
WITHOUT_INITS = ("jit/attention/fmha_v2",)  # which Python cannot find inside a wheel


def wheel():
    wheels = list(SOURCES.glob("flashinfer_python-*.whl"))
    if not wheels:
        skip_or_fail(f"FlashInfer's wheel is not in {SOURCES}, where `make setup` puts it")
    return wheels[0]


class _NativeStubs:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in NATIVE else None

    def create_module(self, spec):
        module = MagicMock(name=spec.name, __path__=[], __spec__=spec, NVMLError=RuntimeError)
        module.jit = module.kernel = lambda function: function
        module.Int32, module.Float32.side_effect, module.Float32.width = int, float, 32
        return module

    def exec_module(self, module):
        pass


def _take_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in (*NATIVE, "flashinfer")]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def pretended_flashinfer(cache, *stand_ins, gpu=B200, empty_packages=()):
    """Yields a record of the kernels' `launches`, and of the `variants` that would have been compiled.

    stand_ins:      functions that take the record, and put torch code in the place of FlashInfer's native launchers
    empty_packages: further folders whose `__init__.py` is missing or must not run
    """
    archive, installed = wheel(), _take_modules()
    record = SimpleNamespace(launches=[], variants=[])
    architecture = f"{gpu.major}.{gpu.minor}a"
    try:
        with (
            patch.object(sys, "meta_path", [_NativeStubs(), *sys.meta_path]),
            patch.dict(os.environ, FLASHINFER_WORKSPACE_BASE=str(cache), FLASHINFER_CUDA_ARCH_LIST=architecture),
        ):
            os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
            for folder in (*SKIPPED_INITS, *WITHOUT_INITS, *empty_packages):
                name = ".".join(Path("flashinfer", folder).parts)
                sys.modules[name] = package = ModuleType(name)
                package.__path__ = [str(archive / "flashinfer" / folder)]
            _pretend_gpu(gpu)
            for stand_in in stand_ins:
                stand_in(record)
            yield record
    finally:
        _take_modules()
        sys.modules.update(installed)


def _pretend_gpu(gpu):
    utils = import_module("flashinfer.utils")
    utils.get_device_properties = lambda _: gpu
    utils.get_compute_capability = lambda _: (gpu.major, gpu.minor)
