"""This module compiles a kernel with Numba, into object code that needs neither Numba nor Python to run."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import register_jitable

from kimi_launch.kernels.common.jit import language, lower_matmul, record  # noqa: F401 (it registers primitives)
from kimi_launch.kernels.common.jit.lower_vectors import ADDRESS, I32, I64, POINTER, PointerType, call, least, primitive
from kimi_launch.kernels.common.jit.target import has, target_machine

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # so nothing raises or allocates
_NUMBERS = {"int": (types.int64, I64), "float": (types.float64, ir.DoubleType())}
_SPINS = 2000  # of a waiting thread, after which it offers its core to others


def compile_kernel(function: Callable[..., Any], kinds: Sequence[str], entry_name: str) -> bytes:
    """`kinds` has "int", "float" or a tensor's dtype for each argument after the task's number."""
    while language.SUBROUTINES:
        register_jitable(**_OPTIONS)(language.SUBROUTINES.pop())
    arguments = [_NUMBERS.get(kind) or (PointerType(kind), POINTER) for kind in kinds]
    compiled = cfunc(types.void(types.int64, *(kind for kind, _ in arguments)), **_OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    entry = _entry(entry_name, compiled.native_name, [kind for _, kind in arguments])
    entry.triple, entry.data_layout = module.triple, module.data_layout
    module.link_in(llvm.parse_assembly(str(entry)))
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name != entry_name and not each.name.startswith("llvm."):
            each.linkage = "internal"
    machine = target_machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    # LLVM would end the process if it could not find a symbol as it loads the code.
    if needed := [each.name for each in module.functions if each.name.startswith(("numba_", "NRT_", "Py"))]:
        raise TypeError(f"{function.__name__} may raise or allocate, which a kernel must not: it calls {needed[0]}")
    code: bytes = machine.emit_object(module)
    return code


def _word(builder: ir.IRBuilder, words: ir.Value, index: int) -> ir.Value:
    return builder.gep(words, [I64(index)])


def _entry(name: str, kernel_name: str, kinds: Sequence[ir.Type]) -> ir.Module:
    """Returns the function that each thread calls with a launch's record.

    As in OpenMP's guided schedule, it claims ever shorter runs of tasks: long ones read memory in order, and short ones
    let the threads end together.
    """
    module = ir.Module()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
    builder, (words,) = ir.IRBuilder(entry.append_basic_block()), entry.args
    arguments, at = [], record.HEADER_WORDS
    for kind in kinds:
        arguments.append(builder.load(builder.bitcast(_word(builder, words, at), kind.as_pointer())))
        at += 2 if kind is POINTER else 1
    tasks, shares = (builder.load(_word(builder, words, each)) for each in (record.TASKS, record.SHARES))
    claimed, ended = _word(builder, words, record.CLAIMED), cgutils.alloca_once_value(builder, I64(0))
    look, claim, leave = (entry.append_basic_block() for _ in range(3))
    builder.branch(look)
    with builder.goto_block(look):
        left = builder.sub(tasks, builder.load_atomic(claimed, "monotonic", align=8))
        builder.cbranch(builder.icmp_signed(">", left, I64(0)), claim, leave)
    with builder.goto_block(claim):
        count = builder.udiv(builder.add(left, builder.sub(shares, I64(1))), shares)
        first = builder.atomic_rmw("add", claimed, count, "monotonic")
        with cgutils.for_range(builder, least(builder, builder.add(first, count), tasks), start=first) as loop:
            call(builder, kernel_name, ADDRESS, loop.index, *arguments)
            builder.store(builder.add(builder.load(ended), I64(1)), ended)
        builder.branch(look)
    with builder.goto_block(leave):
        builder.atomic_rmw("add", _word(builder, words, record.ENDED), builder.load(ended), "release")
        builder.ret_void()
    return module


@primitive(language.run_launch, types.none)
def _run_launch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """A thread waits for tasks and not for threads, so one that has lost its core between two holds nobody up."""
    words = builder.inttoptr(address, I64.as_pointer())
    entry = ir.FunctionType(ir.VoidType(), [words.type]).as_pointer()
    builder.call(builder.inttoptr(builder.load(_word(builder, words, record.ENTRY)), entry), [words])
    tasks, spins = builder.load(_word(builder, words, record.TASKS)), cgutils.alloca_once_value(builder, I64(0))
    look, wait, leave = (builder.append_basic_block() for _ in range(3))
    builder.branch(look)
    builder.position_at_end(look)
    ended = builder.load_atomic(_word(builder, words, record.ENDED), "acquire", align=8)
    builder.cbranch(builder.icmp_signed("<", ended, tasks), wait, leave)
    builder.position_at_end(wait)
    builder.store(builder.add(builder.load(spins), I64(1)), spins)
    if has("sse2"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(builder.icmp_signed(">", builder.load(spins), I64(_SPINS))):
        call(builder, "sched_yield", I32)
    builder.branch(look)
    builder.position_at_end(leave)
