"""The scripts' command lines and reports share these. It imports no torch, which some of them must do without."""

import argparse
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path


def parser_for(docstring: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def progress(text: str) -> None:
    """Each text replaces the last, and an empty one clears the line."""
    print(f"\r\x1b[K{text}\r", end="", file=sys.stderr, flush=True)


def median_and_range(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
