"""These kernels compute multi-head latent attention (MLA) over the paged KV cache."""
