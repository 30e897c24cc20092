"""What one node must have before its ranks start, and where it keeps compiled kernels.

`survey` is the way in, for a launch and for `doctor`. Nothing here imports torch, Triton or Ray.
"""
