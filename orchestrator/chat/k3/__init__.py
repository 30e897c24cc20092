"""Kimi K3's chat dialect has its own prompt, output parser and grammar."""
