"""This folder trains nano-k3, the demo model. It is not part of the package."""
