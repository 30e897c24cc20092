"""The target is the processor that kernels are compiled for: this one, unless Numba's own variables name another."""

import os

import llvmlite
from llvmlite import binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU_NAME == "generic" else llvm.get_host_cpu_features().flatten()
)
DESCRIPTION = f"llvmlite {llvmlite.__version__} for {llvm.get_process_triple()}, {CPU_NAME}: {FEATURES}"


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


HAS_AVX512 = has("avx512f") and has("avx512bw") and has("avx512vl")
HAS_BF16_DOT = HAS_AVX512 and has("avx512bf16")  # vdpbf16ps, which multiplies a pair of BF16 values in each lane
LANES = 16 if HAS_AVX512 else 8  # FP32 values in a vector; LLVM splits one that is wider than the registers


def target_machine() -> llvm.TargetMachine:
    """LLVM's JIT links position-independent x86 code wrongly once it has loaded several objects."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(CPU_NAME, FEATURES, opt=3, reloc=relocation, jit=True)
