"""These kernels compute Kimi Delta Attention (KDA), a gated linear attention."""
