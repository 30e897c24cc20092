"""This module writes the files of a report. Matplotlib is slow to import, so that waits until there is a plot."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DPI = 150


@contextmanager
def writing(path: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror or error}; choose another {flag}") from None


def check_writable(path: Path, flag: str) -> None:
    """Leaves the path as it was."""
    existed = os.path.lexists(path)
    with writing(path, flag):
        path.open("ab").close()
        if not existed:
            path.unlink()


def save_figure(draw: Callable[[], Figure], path: Path) -> None:
    import matplotlib.style

    # The user's own settings might hand the model's name to LaTeX.
    with matplotlib.style.context("default"), warnings.catch_warnings(), writing(path, "--plot"):
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw().savefig(path, dpi=_DPI)


def leave_empty(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, "nothing to measure", horizontalalignment="center", transform=axes.transAxes)
