"""This package compiles, caches and launches the CPU's kernels, which are in each operator's `numba_impl`.

A kernel is written with `language` and `matmul`, and launched through `launch`. Only `compiler` and the modules named
`lower_*` import Numba, so a start that finds its code in the cache never does.
"""
