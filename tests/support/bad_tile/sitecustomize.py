"""On a rank's PYTHONPATH: on the second rank, the Triton experts give wrong results in their largest tile alone."""

import importlib

import_module = importlib.import_module


def spoil(experts):
    import torch.distributed as dist

    from tests.support.interpreter.shortcuts import take_shortcuts

    take_shortcuts()  # the self-check interprets every kernel
    grouped_gemm = experts.grouped_gemm

    def spoiled(x, matrices, order, out, tiling, activation=None):
        grouped_gemm(x, matrices, order, out, tiling, activation)
        if tiling.rows == 128 and dist.get_rank() == 1:
            out.values.mul_(-8)

    experts.grouped_gemm, experts.spoiled = spoiled, True


def import_and_spoil(name, package=None):
    module = import_module(name, package)
    if name.endswith("fused_moe.triton_impl") and not hasattr(module, "spoiled"):
        spoil(module)
    return module


importlib.import_module = import_and_spoil
