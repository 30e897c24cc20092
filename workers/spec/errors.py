"""This module defines the failure that a user can act on."""

_ERROR_CHARACTERS = 600


class LaunchError(Exception):
    """A deployment cannot start or go on. The message names the cause and a way out, and needs no traceback."""


def error_summary(error: Exception) -> str:
    """Returns one line. Triton puts the cause of a failed compilation after a listing of the source."""
    text, half = " ".join(str(error).split()), _ERROR_CHARACTERS // 2
    if len(text) > _ERROR_CHARACTERS:
        text = f"{text[:half]} ... {text[-half:]}"
    return f"{type(error).__name__}: {text}"
