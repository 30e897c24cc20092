"""Serve a sharded Kimi K3 from a recipe."""
