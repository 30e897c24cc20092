"""One pass of Triton's interpreter over a launch's programs, in which every access is checked and recorded."""

from contextlib import contextmanager

import numpy as np
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from tests.support.interpreter.accesses import Access, KernelFault, Kind, source_lines

# A pointer carries its argument's number in its top byte, which survives all arithmetic and reshaping.
TAG_SHIFT = 56
_ADDRESS_BITS = np.uint64((1 << TAG_SHIFT) - 1)

_ACQUIRING = (ir.MEM_SEMANTIC.ACQUIRE, ir.MEM_SEMANTIC.ACQUIRE_RELEASE)
_RELEASING = (ir.MEM_SEMANTIC.RELEASE, ir.MEM_SEMANTIC.ACQUIRE_RELEASE)


class Execution:
    """Masked loads with no `other` give NaN or -1. The one at `huge_at` gives huge values of both signs instead."""

    def __init__(self, launch, programs, huge_at=None):
        self._launch, self._huge_at = launch, huge_at
        self.accesses = []
        self.poisoned = {}  # a load for each source line at which some lane was left undefined
        self._released = {}  # by address: what an atomic acquires there
        with self._hooked():
            for self._program in programs:
                self._barriers, self._acquired = 0, {}
                builder.set_grid_idx(*self._program)
                launch.function(**launch.values)
        self.writes = [access for access in self.accesses if access.kind is not Kind.LOAD]

    def undo(self):
        for access in reversed(self.writes):
            access.write(access.before)

    @contextmanager
    def _hooked(self):
        hooks = {
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_rmw": self._atomic_rmw,
            "create_atomic_cas": self._atomic_cas,
            "create_barrier": self._barrier,
        }
        vars(builder).update(hooks)
        try:
            yield
        finally:
            for name in hooks:
                delattr(builder, name)

    def _load(self, pointers, mask, other, *options):
        pointers, access = self._record(Kind.LOAD, pointers, mask.data)
        if other is None and len(access.addresses) < access.mask.size:
            self.poisoned.setdefault(access.lines, access)
            pattern = [0x7B, 0xFB] if access.lines == self._huge_at else [0xFF]
            poison = np.resize(np.array(pattern, np.uint8).repeat(access.width), access.mask.size * access.width)
            dtype = pointers.get_element_ty()
            other = TensorHandle(poison.view(interpreter._get_np_dtype(dtype)).reshape(access.mask.shape), dtype)
        return InterpreterBuilder.create_masked_load(builder, pointers, mask, other, *options)

    def _store(self, pointers, value, mask, *options):
        pointers, access = self._record(Kind.STORE, pointers, mask.data)
        access.stored = value.data.reshape(access.mask.shape)[access.mask].view(f"u{access.width}")
        return InterpreterBuilder.create_masked_store(builder, pointers, value, mask, *options)

    def _atomic_rmw(self, operation, pointers, value, mask, semantic, scope):
        pointers, access = self._record(Kind.ATOMIC, pointers, mask.data)
        self._synchronize(access, semantic, scope)
        return InterpreterBuilder.create_atomic_rmw(builder, operation, pointers, value, mask, semantic, scope)

    def _atomic_cas(self, pointers, expected, value, semantic, scope):
        pointers, access = self._record(Kind.ATOMIC, pointers, np.ones(pointers.data.shape, bool))
        self._synchronize(access, semantic, scope)
        return InterpreterBuilder.create_atomic_cas(builder, pointers, expected, value, semantic, scope)

    def _barrier(self):
        self._barriers += 1

    def _synchronize(self, access, semantic, scope):
        """Only a scalar atomic orders programs: its result reaches all threads."""
        if access.mask.size > 1 or len(access.addresses) == 0 or scope == ir.MEM_SYNC_SCOPE.CTA:
            return
        released = self._released.setdefault(access.addresses.item(), {})
        if semantic in _ACQUIRING:
            self._acquired = self._acquired | released
        if semantic in _RELEASING:
            released |= self._acquired | {self._program: access}

    def _record(self, kind, pointers, mask):
        """Returns the pointers without their tags, and the access, which is known to be in bounds."""
        launch, mask = self._launch, mask.astype(bool, copy=False).reshape(pointers.data.shape)
        lines = source_lines(launch.function.__code__)
        tagged = pointers.data[mask].view(np.int64)
        # A lane that is masked out may point anywhere.
        tag = int(tagged[0] if len(tagged) else pointers.data.flat[0]) >> TAG_SHIFT
        argument = launch.arguments.get(tag)
        if argument is None:
            raise KernelFault(f"{launch.name}: the pointer at {lines[0][0]}:{lines[0][1]} is far from every argument")
        addresses, width = tagged - (tag << TAG_SHIFT), interpreter._get_np_dtype(pointers.get_element_ty()).itemsize
        access = Access(kind, argument, lines, self._program, self._barriers, self._acquired, mask, addresses, width)
        if len(addresses):
            if (outside := argument.outside(addresses, width)).any():
                element = argument.describe(addresses[outside][0])
                raise KernelFault(f"{launch.name}: out of bounds: {access} reaches {element}")
            if kind is not Kind.LOAD:
                access.before = access.read()
            self.accesses.append(access)
        return TensorHandle(pointers.data & _ADDRESS_BITS, pointers.dtype), access
