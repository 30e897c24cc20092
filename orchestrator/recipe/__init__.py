"""This package has the schema of recipes, and reads them from files, mappings and `--set` pairs."""

from kimi_launch.orchestrator.recipe.errors import RecipeError
from kimi_launch.orchestrator.recipe.reading import RecipeSource, given, read_recipe
from kimi_launch.orchestrator.recipe.schema import Recipe

__all__ = ["Recipe", "RecipeError", "RecipeSource", "given", "read_recipe"]
