"""This module reads the hints by which clients say that requests belong to one conversation."""

from starlette.datastructures import Headers
from starlette.types import Scope

# The first that a request has counts, and goes before `prompt_cache_key` in its body.
HEADERS = (
    "x-session-id",
    "x-dynamo-session-id",
    "x-smg-routing-key",
    "x-claude-code-session-id",
    "session-id",  # Codex
    "x-session-affinity",  # opencode
)


def session_of(hint: str | None) -> int | None:
    """Returns a number in place of the hint, which may be of any length."""
    return hash(hint) if hint else None


def session_in_headers(scope: Scope) -> int | None:
    return session_of(next(filter(None, map(Headers(scope=scope).get, HEADERS)), None))
