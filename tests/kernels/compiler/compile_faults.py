"""Compiles the kernels that the known compiler faults bear on, with and without the settings that avoid them.

`test_compile.py` runs this under an older Triton. It prints each case's reports as JSON.
"""

import json

from tests.kernels.compile_k3 import sample
from tests.kernels.compiler.compiling import compile_launches, multiplies, name_of
from tests.kernels.compiler.k3_launches import Gpu, k3_steps

FP8_GEMM, RECURRENCE = "fp8_linear._fp8_gemm_kernel", "kda_prefill._recurrence_kernel"


def matrix_launches(deployment, gpu):
    return [each for step in k3_steps(deployment, gpu) for each in step.launches if multiplies(each.kernel)]


def each_fp8_tile(launches):
    return list({each.kwargs["BLOCK_M"]: each for each in launches if name_of(each) == FP8_GEMM}.values())


def last_recurrence(launches):
    return [each for each in launches if name_of(each) == RECURRENCE][-1:]


def main():
    # Each of the two faults is on one architecture, so the other's launches are the ones that do not avoid it.
    hopper, blackwell = (matrix_launches("DEP16 FP8", Gpu.of(capability)) for capability in (90, 100))
    cases = {
        "sm_90": compile_launches([*sample(hopper, 90), *each_fp8_tile(hopper)], 90),
        "fp8 unavoided": compile_launches(each_fp8_tile(blackwell), 90),
        "recurrence": compile_launches(last_recurrence(blackwell), 100),
        "recurrence unavoided": compile_launches(last_recurrence(hopper), 100),
    }
    print(json.dumps({name: list(reports) for name, reports in cases.items()}))


if __name__ == "__main__":
    main()
