"""This module keeps a deployment's own traffic away from the HTTP proxy that the environment names."""

from collections.abc import Mapping

_SPELLINGS = ("no_proxy", "NO_PROXY")  # programs differ in which they read
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def bypassing_proxy(environment: Mapping[str, str], *hosts: str | None) -> dict[str, str]:
    """Returns the environment with loopback and `hosts` added to the user's own exceptions from the proxy."""
    own = [entry.strip() for name in _SPELLINGS for entry in environment.get(name, "").split(",")]
    exceptions = dict.fromkeys(filter(None, [*own, *_LOOPBACK, *hosts]))
    value = "*" if "*" in exceptions else ",".join(exceptions)  # most programs know the wildcard only when alone
    return {**environment, **dict.fromkeys(_SPELLINGS, value)}
