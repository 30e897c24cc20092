"""Compiles recorded launches as Triton's launcher would, with no GPU, and reports on each binary."""

import re
import subprocess
import tempfile
from functools import cache

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import KernelInterface, create_function_from_signature

from tests.kernels.compiler.k3_launches import SHARED_BYTES
from tests.kernels.compiler.sass_scan import register_hazards
from tests.support.kernel_names import kernel_name

TENSOR_MEMORY_COLUMNS = 512


@cache
def multiplies(kernel):
    """Whether it has a matrix product, itself or in a function that it calls."""
    names, scope = kernel.fn.__code__.co_names, kernel.fn.__globals__
    called = (scope[name] for name in names if isinstance(scope.get(name), KernelInterface))
    return "dot" in names or "dot_scaled" in names or any(map(multiplies, called))


@cache
def _backend(capability):
    return make_backend(GPUTarget("cuda", capability, 32))


@cache
def _binder(kernel, capability):
    return create_function_from_signature(kernel.signature, kernel.params, _backend(capability))


def variants(launches, capability):
    """One launch for each compilation that Triton's launcher would make, with its bound arguments."""
    found = {}
    for launch in launches:
        _, specialisation, options = bound = _binder(launch.kernel, capability)(*launch.args, **launch.kwargs)
        found.setdefault((launch.kernel, str(specialisation), str(options)), (launch, bound))
    return found


def _tool_output(tool, option, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool.path, option, file.name], capture_output=True, text=True, check=True).stdout


def _scan(compiled):
    """Only a `wgmma` whose left operand is a list of registers can have any, and disassembling is slow."""
    if not re.search(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{", compiled.asm["ptx"]):
        return []
    return register_hazards(sass_of(compiled))


def _awaits_inputs(ptx):
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    return bool(wait) and not re.search(r"\b(st|atom|red)\.\S*global|\bret;", before)


def resource_usage(cubin):
    usage = _tool_output(triton.knobs.nvidia.cuobjdump, "-res-usage", cubin)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "stack_bytes": int(stack)}


def compile_launch(launch, capability):
    backend, bound = _backend(capability), _binder(launch.kernel, capability)(*launch.args, **launch.kwargs)
    options, *source = launch.kernel._pack_args(backend, dict(launch.kwargs), *bound)
    return triton.compile(ASTSource(launch.kernel, *source), target=backend.target, options=options.__dict__)


def sass_of(compiled):
    return _tool_output(triton.knobs.nvidia.nvdisasm, "--print-code", compiled.asm["cubin"])


def compile_launches(launches, capability):
    for launch, _ in variants(launches, capability).values():
        compiled = compile_launch(launch, capability)
        yield {
            "kernel": name_of(launch),
            "capability": capability,
            "triton": triton.__version__,
            "shared_bytes": compiled.metadata.shared,
            "tensor_memory_columns": getattr(compiled.metadata, "tmem_size", 0) or 0,
            **resource_usage(compiled.asm["cubin"]),
            "register_hazards": _scan(compiled),
            "launches_early": launch.kwargs.get("launch_pdl", False) and not _awaits_inputs(compiled.asm["ptx"]),
            "multiplies": multiplies(launch.kernel),
            "tensor_cores": sorted(set(re.findall(r"tcgen05\.mma|wgmma|mma\.sync", compiled.asm["ptx"]))),
            "constants": {name: str(value) for name, value in launch.kwargs.items()},
            "reads_fp8": any(getattr(argument, "dtype", None) == torch.float8_e4m3fn for argument in launch.args),
        }


def name_of(launch):
    """With its operator, such as `kda_decode._decode_kernel`."""
    return kernel_name(launch.kernel)


def faults(report):
    if report["stack_bytes"]:
        yield f"spills {report['stack_bytes']} bytes"
    if report["shared_bytes"] > SHARED_BYTES[report["capability"]]:
        yield f"needs {report['shared_bytes']} bytes of shared memory"
    if report["tensor_memory_columns"] > TENSOR_MEMORY_COLUMNS:
        yield f"needs {report['tensor_memory_columns']} columns of tensor memory"
    if report["multiplies"] and not report["tensor_cores"]:
        yield "uses no tensor cores"
    if report["launches_early"]:
        yield "is launched with PDL, and may write or end before it has waited for its inputs"
    yield from hazards(report)


def hazards(report):
    if writes := report["register_hazards"]:
        yield f"overwrites a running wgmma's operand {len(writes)} times, first at {writes[0]}"
