"""These kernels serve the DSpark draft model alone."""
