"""This tests, times and tunes the kernels on one GPU. It runs from a checkout, with the project not installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "src"))
