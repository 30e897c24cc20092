"""These kernels route tokens to their experts, and run the experts."""
