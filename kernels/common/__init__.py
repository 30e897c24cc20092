"""Several families of kernels share these types and helpers."""
