"""Compiles the launches that the wrappers make at Kimi K3's shapes. It needs no GPU, and no interpreter.

`python -m tests.kernels.compile_k3 100` prints a line of JSON for each compilation for sm_100.
"""

import argparse
import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from kimi_launch.kernels.activation import Activation
from kimi_launch.kernels.experts import ExpertMatrices
from kimi_launch.kernels.kda import KdaInputs, KdaWeights
from kimi_launch.kernels.residual_mix import Mix
from kimi_launch.kernels.spans import Spans
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.kernels.support import OPERATORS
from tests.support.triton_trace import recorded_launches

META = torch.device("meta")
FP32, INT32, UINT8 = torch.float32, torch.int32, torch.uint8
HEADS = (6, 96)  # a rank's, under TEP16 and DEP16
TOKENS = (1, 16, 61, 2048, 8192)


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device=META)


def run_attention(kernels, dtype, heads, tokens):
    width = heads * 128
    inputs = KdaInputs(*(empty(dtype, tokens, size) for size in (3 * width, width, heads, width)))
    parameters = empty(FP32, 3 * width, 4), empty(FP32, heads), empty(FP32, width), empty(FP32, 128)
    weights = KdaWeights(*parameters, eps=1e-5, gate_lower_bound=-5.0)
    window, state = empty(dtype, 64, 3, 3 * width), empty(FP32, 64, heads, 128, 128)
    pages, kv_up = empty(dtype, 65536, 64, 576), empty(dtype, heads, 256, 512)

    spans, slot = Spans((tokens,), (3 * tokens,), META), empty(INT32, 1)
    kernels.short_conv(inputs.qkv, weights.conv, window, slot, spans)
    kernels.kda_prefill(inputs, weights, state, slot, spans)
    kernels.mla_prefill(empty(dtype, tokens, heads, 192), kv_up, pages, empty(INT32, 1, tokens), spans, 0.07)

    each, table = empty(INT32, tokens), empty(INT32, tokens, tokens)
    kernels.kda_decode(inputs, weights, window, state, each)
    kernels.mla_decode(empty(dtype, tokens, heads, 576), pages, table, each, 512, 0.07)


def run_experts(kernels, dtype, tokens):
    shapes = [(2 * 3072, 3584), (3584, 3072)]
    plain = [ExpertMatrices(empty(dtype, 56, n, k)) for n, k in shapes]
    packed = [ExpertMatrices(empty(UINT8, 56, n, k // 2), empty(UINT8, 56, n, k // 32)) for n, k in shapes]
    routed = empty(dtype, tokens, 3584), empty(INT32, tokens, 16), empty(FP32, tokens, 16)
    for matrices in (packed, plain):
        kernels.experts(*routed, *matrices, Activation(soft_caps=(4.0, 25.0)))


def run_residual_mix(kernels, dtype, tokens):
    running, weight, bank = empty(dtype, tokens, 7168), empty(dtype, 7168), empty(dtype, 8, 8192, 7168)
    kernels.residual_mix(running, None, None, weight, 1e-5)
    for rows in range(1, 9):
        kernels.residual_mix(running, running, Mix(bank[:rows, :tokens], weight, weight), weight, 1e-5)


def k3_launches(dtype, token_counts=TOKENS):
    kernels = load_kernels(dict.fromkeys(OPERATORS, "triton"), META)
    with recorded_launches() as launches:
        for tokens in token_counts:
            for heads in HEADS:
                run_attention(kernels, dtype, heads, tokens)
            run_experts(kernels, dtype, tokens)
            run_residual_mix(kernels, dtype, tokens)
    return launches


def specialise(launch, backend):
    """The source and options that Triton's launcher would compile for these arguments."""
    kernel = launch.kernel
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound = bind(*launch.args, **launch.kwargs)
    options, signature, constants, attributes = kernel._pack_args(backend, launch.kwargs, *bound)
    return ASTSource(kernel, signature, constants, attributes), options


def resource_usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "stack_bytes": int(stack)}


def compile_launches(launches, capability):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    seen = set()
    for launch in launches:
        source, options = specialise(launch, backend)
        if (key := (source.hash(), options.hash())) in seen:
            continue
        seen.add(key)
        compiled = triton.compile(source, target=target, options=options.__dict__)
        yield {
            "kernel": launch.name,
            "shared_bytes": compiled.metadata.shared,
            "tensor_memory_columns": getattr(compiled.metadata, "tmem_size", 0) or 0,
            **resource_usage(compiled.asm["cubin"]),
            "tensor_cores": sorted(set(re.findall(r"tcgen05\.mma|wgmma|mma\.sync", compiled.asm["ptx"]))),
            "constants": {name: str(value) for name, value in launch.kwargs.items()},
            "absent": [index for index, argument in enumerate(launch.args) if argument is None],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--only", default="", help="a pattern that the kernel's name must contain")
    arguments = parser.parse_args()
    chosen = [each for each in k3_launches(getattr(torch, arguments.dtype)) if re.search(arguments.only, each.name)]
    for report in compile_launches(chosen, arguments.capability):
        print(json.dumps(report), flush=True)
