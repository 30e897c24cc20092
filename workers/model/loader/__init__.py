"""The ranks of a node read a checkpoint once between them, and each copies its shares to its device."""

from kimi_launch.workers.model.loader.loader import ProgressCallback, load_checkpoint

__all__ = ["ProgressCallback", "load_checkpoint"]
