"""FlashInfer's own Python code, read from its wheel, on a pretended B200 whose two kernels are done in torch.

The stand-ins are as careless as the real kernels may be: they read whole tiles, and leave NaN for a length of 0.
"""

import math
import os
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from tests.support.needs import skip_or_fail

SOURCES = Path(__file__).parents[3] / ".venv" / "sources"
B200 = SimpleNamespace(major=10, minor=0, multi_processor_count=148, name="NVIDIA B200")
TILE_ROWS = 128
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
def pretended_flashinfer(cache):
    """Yields a record of the kernels' `launches`, and of the `variants` that cute-dsl would have compiled."""
    archive, installed = wheel(), _take_modules()
    record = SimpleNamespace(launches=[], variants=[])
    try:
        with (
            patch.object(sys, "meta_path", [_NativeStubs(), *sys.meta_path]),
            patch.dict(os.environ, FLASHINFER_WORKSPACE_BASE=str(cache), FLASHINFER_CUDA_ARCH_LIST="10.0a"),
        ):
            os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
            for folder in SKIPPED_INITS + WITHOUT_INITS:
                name = ".".join(Path("flashinfer", folder).parts)
                sys.modules[name] = package = ModuleType(name)
                package.__path__ = [str(archive / "flashinfer" / folder)]
            _pretend(record)
            yield record
    finally:
        _take_modules()
        sys.modules.update(installed)


def _pretend(record):
    utils = import_module("flashinfer.utils")
    utils.get_device_properties = lambda _: B200
    utils.get_compute_capability = lambda _: (B200.major, B200.minor)
    import_module("flashinfer.cute_dsl.utils").get_num_sm = lambda _: B200.multi_processor_count

    def trtllm_gen(*arguments):
        record.launches.append("trtllm-gen")
        _trtllm_gen(*arguments)

    def cute_dsl(*arguments):
        record.launches.append("cute-dsl")
        _cute_dsl(*arguments)

    def compile_cute_dsl(**variant):
        if variant not in record.variants:
            record.variants.append(variant)
        return cute_dsl

    launcher = SimpleNamespace(trtllm_paged_attention_decode=trtllm_gen)
    import_module("flashinfer.mla._batch_mla._backends.trtllm_gen_backend").get_trtllm_gen_fmha_module = lambda: (
        launcher
    )
    import_module("flashinfer.cute_dsl.attention.monolithic.mla_decode")._get_compiled_mla_kernel = compile_cute_dsl


def _trtllm_gen(out, _, query, keys, values, workspace, counters, table, lengths, tokens, longest, *rest):
    """Arguments come in the order of the C++ launcher's, whose checks and workspace layout are restated here."""
    score_scale, out_scale, *_ = rest
    lse, lse_scale = rest[17:19]
    assert tokens == 1
    assert query.dtype == keys.dtype
    assert query.is_contiguous()
    assert lengths.max() <= longest
    assert not counters.any()
    statistics, guard, split_parts = 8 * 256 * lse.numel(), 1 << 20, B200.multi_processor_count * 64 * (8 + 4 * 512)
    assert workspace.nbytes >= statistics + guard + split_parts
    if isinstance(score_scale, torch.Tensor):
        score_scale = score_scale * math.log(2)  # a tensor comes in base 2
    _attend(query, keys[:, 0], table, lengths, score_scale, out_scale, lse_scale, out[:, 0], lse)


def _cute_dsl(query, query_rope, keys, keys_rope, table, out, lse, workspace, splits, lengths, *rest):
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (query, query_rope, keys, keys_rope, table, lengths))
    query, keys = torch.cat([query, query_rope], dim=-1), torch.cat([keys, keys_rope], dim=-1)
    _attend(query[:, 0], keys, table, lengths, *rest[-3:], out[:, 0], lse[:, 0])


def _attend(query, pages, table, lengths, score_scale, out_scale, lse_scale, out, lse):
    assert table.dtype == lengths.dtype == torch.int32
    assert table.is_contiguous()
    assert lengths.is_contiguous()
    pages = pages.float()
    for index, length in enumerate(lengths.tolist()):
        entries = math.ceil(length / TILE_ROWS) * TILE_ROWS // pages.shape[1]
        rows = pages[table[index, :entries]].flatten(0, 1)
        scores = query[index].float() @ rows.T * score_scale
        scores[:, length:] = -torch.inf
        out[index] = scores.softmax(dim=1) @ rows[:, : out.shape[2]] * out_scale if length else torch.nan
        lse[index] = scores.logsumexp(dim=1) / math.log(2) * lse_scale if length else torch.nan
