"""A checkpoint with Kimi K3's real widths, served on the Triton kernels and judged in FP64."""
