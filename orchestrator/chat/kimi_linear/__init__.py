"""Kimi-Linear's chat dialect renders the checkpoint's template, and parses its output."""
