"""Spares Triton's interpreter work that changes no result. That pays for the checks."""

from dataclasses import replace
from functools import cache
from operator import index
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


@cache
def take_shortcuts():
    # Triton patches its language anew for every launch, and for every call of a device function.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)

    # It repeats 32-bit arithmetic in 64 bits, for an assertion that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It builds a table of all types to look one up. Tiles and pointers are not hashable.
    look_up = interpreter._get_np_dtype
    look_up_scalar = cache(look_up)
    interpreter._get_np_dtype = lambda dtype: look_up(dtype) if dtype.scalar.is_ptr() else look_up_scalar(dtype.scalar)

    _remember_shapes()


def _remember_shapes():
    """Each operation validates and wraps the shapes of several tiles, though a kernel has few distinct ones."""
    init_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    types, tensors = {}, {}

    def remembered_type(self, element_ty, shape):
        key = element_ty.name, *map(index, shape)
        if key not in types:
            init_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def remembered_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = remembered_type, remembered_tensor
