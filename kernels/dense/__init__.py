"""These kernels compute the dense products, norms, activations and attention residuals."""
