"""Trains nano-k3, the demo model. Not part of the package."""
