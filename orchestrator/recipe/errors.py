"""A failure to read a recipe has its own error, apart from that of a recipe that cannot work."""

from kimi_launch.workers.spec.errors import LaunchError


class RecipeError(LaunchError):
    """A recipe or a `--set` pair is unreadable, or does not fit the schema."""
