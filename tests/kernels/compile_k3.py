"""Compiles the launches of real steps of a few-layer Kimi K3 rank. It needs no GPU, and no interpreter.

`python -m tests.kernels.compile_k3 90 100 103` compiles every variant for those targets and prints a table.
"""

import argparse
import ast
import json
import re
import sys
from itertools import groupby
from pathlib import Path

import triton

from tests.kernels.compiler.compiling import compile_launches, faults, hazards, multiplies, name_of, variants
from tests.kernels.compiler.k3_launches import (
    DEPLOYMENTS,
    SAMPLED_DEPLOYMENTS,
    SHARED_BYTES,
    Gpu,
    draw_launches,
    empty,
    every_launch,
    k3_settings,
    k3_steps,
    other_tilings,
)
from tests.support.kernel_names import operator_of

__all__ = ["DEPLOYMENTS", "compile_launches", "empty", "k3_settings", "name_of", "variants"]  # for other tests

DRAW_VARIANTS = 8  # one for each of two calls on a share, and two for each of three on the whole vocabulary
KERNELS = Path(__file__).parents[2] / "kernels"


def sample(launches, capability):
    """Each kernel's last variant, and its first too if it has a matrix product."""
    by_kernel = {}
    for launch, _ in variants(launches, capability).values():
        by_kernel.setdefault(launch.kernel, []).append(launch)
    return [each[at] for kernel, each in by_kernel.items() for at in ((0, -1) if multiplies(kernel) else (-1,))]


def launched_kernels(folder):
    """From the source: each `@triton.jit` function that is launched as `name[grid]`, or that nothing uses."""
    trees = {path: ast.parse(path.read_text()) for path in folder.rglob("*.py")}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    called = {ast.unparse(part) for node in nodes if isinstance(node, ast.Call) for part in (node.func, *node.args)}
    launched = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Subscript)}
    return {
        f"{operator_of(path)}.{node.name}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        and (node.name in launched or node.name not in called)
    }


def unwarmed(capability, deployments):
    """Variants that a step needs, and that its rank's warm-up has not compiled."""
    for deployment in deployments:
        steps = k3_steps(deployment, Gpu.of(capability))
        warm = variants([each for step in steps if step.warming_up for each in step.launches], capability)
        for key, (launch, _) in variants([each for step in steps for each in step.launches], capability).items():
            if key not in warm:
                yield f"{deployment}: {name_of(launch)} {key[1]}"


def bad_grids(launches):
    return [
        f"{name_of(each)} {each.grid}"
        for each in launches
        if min(each.grid) < 1 or max(each.grid[1:], default=1) >= 2**16
    ]


def table(reports):
    """Each kernel's worst variant."""
    yield "| kernel | target | variants | registers | stack | shared KiB | tensor cores |"
    yield "|---|---|--:|--:|--:|--:|---|"
    row_of = lambda report: (report["kernel"], report["capability"])  # noqa: E731
    for (kernel, capability), group in groupby(sorted(reports, key=row_of), row_of):
        each = list(group)
        registers, stack, shared = (max(r[name] for r in each) for name in ("registers", "stack_bytes", "shared_bytes"))
        cores = ", ".join(sorted({name for report in each for name in report["tensor_cores"]}))
        yield f"| {kernel} | sm_{capability} | {len(each)} | {registers} | {stack} | {shared / 1024:.0f} | {cores} |"


def launch_problems(launches, capability, deployments):
    """Those that show without compiling."""
    yield from (f"outside CUDA's limits: {grid}" for grid in sorted(set(bad_grids(launches))))
    yield from (f"not in the warm-up of {each}" for each in unwarmed(capability, deployments))
    yield from (f"never launched: {name}" for name in sorted(launched_kernels(KERNELS) - set(map(name_of, launches))))
    if (count := len(variants(draw_launches(), capability))) != DRAW_VARIANTS:
        yield f"the draw has {count} variants, and should have {DRAW_VARIANTS}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, choices=SHARED_BYTES, nargs="+")
    parser.add_argument("--only", default="", help="a pattern that the kernel's name must contain")
    parser.add_argument("--sample", action="store_true", help="one or two variants of each kernel")
    parser.add_argument("--tilings", action="store_true", help="scan the tuner's other choices, for hazards alone")
    parser.add_argument("--json", action="store_true", help="print every variant in place of the table")
    arguments = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("Triton compiles nothing while TRITON_INTERPRET is set; unset it")
    if not any(re.search(arguments.only, name) for name in launched_kernels(KERNELS)):
        parser.error(f"no kernel's name matches {arguments.only!r}: {', '.join(sorted(launched_kernels(KERNELS)))}")
    deployments = SAMPLED_DEPLOYMENTS if arguments.sample or arguments.tilings else DEPLOYMENTS
    judge = hazards if arguments.tilings else faults  # a tuner sees for itself that a tiling is slow or too large
    reports, problems = [], []
    for capability in arguments.capabilities:
        if arguments.tilings:
            launches = [each for name in deployments for each in other_tilings(name, Gpu.of(capability))]
            launches = [each for each in launches if multiplies(each.kernel)]
        else:
            launches = every_launch(capability, deployments)
            problems += launch_problems(launches, capability, deployments)
        launches = [each for each in launches if re.search(arguments.only, name_of(each))]
        launches = sample(launches, capability) if arguments.sample else launches
        count = len(variants(launches, capability))
        for number, report in enumerate(compile_launches(launches, capability), 1):
            found = [f"sm_{capability} {report['kernel']} {fault}: {report['constants']}" for fault in judge(report)]
            print(f"sm_{capability} {number}/{count} {report['kernel']}", *found, sep="\n  ", file=sys.stderr)
            reports.append(report)
            problems += found
    print(json.dumps(reports) if arguments.json else "\n".join(table(reports)))
    sys.exit("\n".join(["problems:", *problems]) if problems else 0)


if __name__ == "__main__":
    main()
