"""A worker checks its kernels, sizes its caches and warms up before it serves."""
