"""`kimi-launch doctor` finds what this machine has, and whether the kernels work on it.

`diagnose` is the way in. Only child processes import torch, so a broken install or a crash still ends in a report.
"""
