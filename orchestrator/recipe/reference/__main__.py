"""`make docs` runs this module from the root of a checkout."""

from pathlib import Path

from kimi_launch.orchestrator.recipe.reference.json_schema import json_schema
from kimi_launch.orchestrator.recipe.reference.page import refreshed

if __name__ == "__main__":
    page = Path("docs/recipes.md")
    page.write_text(refreshed(page.read_text()))
    Path("recipes/recipe.schema.json").write_text(json_schema())
