"""The failure that a user can act on."""


class LaunchError(Exception):
    """A deployment cannot start or go on. The message names the cause and a way out, and needs no traceback."""
