"""This module reads the files to convert, within the limits that recipes have."""

import os
import sys
from typing import Any

from kimi_launch.orchestrator.convert.notes import Notes
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.document import MAX_BYTES, decode, parse


def read_text(name: str) -> str:
    """Reads a file, or stdin for `-`."""
    if name == "-":
        return decode(sys.stdin.buffer.read(MAX_BYTES + 1), "stdin")
    try:
        with open(os.path.expanduser(name), "rb") as file:
            return decode(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise RecipeError(f"cannot read {name[:200]}: {error.strerror}") from None
    except ValueError:
        raise RecipeError("a file's name has a NUL character; remove it") from None


def read_yaml(text: str, name: str, notes: Notes) -> dict[str, Any]:
    """Of a repeated key the last counts, as it does for the programs that these files were written for."""
    document = parse(text, name, allow_repeats=True)
    if not isinstance(document.value, dict):
        raise RecipeError(f"{name} is not a list of `key: value` lines")
    for path in document.repeats or ():
        notes.remark(f"{'.'.join(path)[:100]} is repeated, and only the last, on line {document.lines[path]}, counts")
    return document.value
