"""This module defines the options of the simulator, which `simulate` and `plan` share."""

from pathlib import Path
from typing import Annotated

import typer


def _chance(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise typer.BadParameter("give a chance from 0 to 1")
    return value


AcceptanceOption = Annotated[
    float | None,
    typer.Option(
        callback=_chance,
        metavar="P",
        help="A draft's chance.  [default: 0.77 with DSpark, 0.4 with the suffix automaton]",
    ),
]
ProfileOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Step costs from `calibrate` or the GPU benchmark.")
]
