"""Launches interpreted Triton kernels so that faults show which a GPU would have, and the plain interpreter hides."""

import inspect
import random
from collections import Counter
from itertools import product

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from tests.support.interpreter.accesses import Argument, KernelFault, Kind
from tests.support.interpreter.execution import TAG_SHIFT, Execution
from tests.support.interpreter.harmless import is_harmless
from tests.support.interpreter.races import find_races
from tests.support.interpreter.shortcuts import take_shortcuts
from tests.support.kernel_names import kernel_name

checked_launches = Counter()  # by kernel, of those that had a program


def check_every_launch():
    """From now on, in this process."""
    take_shortcuts()
    interpreter.InterpretedFunction.run = _run
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's own fails with NumPy 2.4


def _run(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    try:
        Launch(kernel, grid, args, kwargs).run()
    except Exception as error:
        raise InterpreterError(repr(error)) from error


class Launch:
    def __init__(self, kernel, grid, args, kwargs):
        self.function = kernel.rewrite()
        self.name = kernel_name(kernel)
        kwargs = {name: value for name, value in kwargs.items() if name in kernel.arg_names}  # not `num_warps`
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        constexprs = interpreter.GridExecutor(self.function, kernel.arg_names, grid).constexprs

        self.values, self.arguments = dict(bound.arguments), {}
        for tag, (name, value) in enumerate(bound.arguments.items(), 1):
            if name not in constexprs:
                self.values[name] = interpreter._implicit_cvt(value)
            if hasattr(value, "data_ptr"):
                self.arguments[tag] = Argument(name, value)
                self.values[name].handle.data += np.uint64(tag << TAG_SHIFT)

        self.grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
        self.programs = list(product(*map(range, self.grid)))
        # The seed comes from the launch itself, so a test fails alone as it did among the others.
        shapes = [tuple(argument.tensor.shape) for argument in self.arguments.values()]
        random.Random(f"{self.name} {self.grid} {shapes}").shuffle(self.programs)

    def run(self):
        interpreter.interpreter_builder.set_grid_dim(*self.grid)
        execution = Execution(self, self.programs)
        self._check_races(execution)
        for lines, load in execution.poisoned.items():
            if change := self._change_on_rerun(execution, self.programs, huge_at=lines):
                raise KernelFault(f"{self.name}: undefined value: {load} has no `other`, and that decides {change}")
        # Without races, only atomics can make the order matter.
        atomic = next((access for access in execution.writes if access.kind is Kind.ATOMIC), None)
        if atomic and len(self.programs) > 1 and (change := self._change_on_rerun(execution, self.programs[::-1])):
            raise KernelFault(f"{self.name}: the order of programs, through {atomic}, decides {change}")
        if self.programs:
            checked_launches[self.name] += 1

    def _check_races(self, execution):
        for earlier, later, addresses in find_races(execution.accesses):
            if not is_harmless(self.name, earlier, later, addresses):
                barrier_would_do = earlier.program == later.program or earlier.program in later.acquired
                fault = "missing barrier" if barrier_would_do else "race between programs"
                element = earlier.argument.describe(addresses[0])
                raise KernelFault(f"{self.name}: {fault}: {earlier} and {later} meet at {element}")

    def _change_on_rerun(self, first, programs, huge_at=None):
        """Describes an element that another execution leaves otherwise. Memory ends as the first one left it."""
        results = [access.read() for access in first.writes]
        first.undo()
        with np.errstate(all="ignore"):
            second = Execution(self, programs, huge_at)
        writes = first.writes + second.writes
        other_results = [access.read() for access in writes]
        second.undo()
        for access, bits in zip(first.writes, results, strict=True):
            access.write(bits)
        for access, bits in zip(writes, other_results, strict=True):
            if (differs := access.read() != bits).any():
                return f"{access.argument.describe(access.addresses[differs][0])}, in {access}"
        return None
