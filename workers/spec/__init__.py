"""These modules describe what a rank will hold, as plain data. Nothing here imports torch.

The configs and settings come first. `weights` builds on them, and `memory` on both.
"""
