"""This module writes the parts of docs/recipes.md that come from the shipped recipes and the tables of keys."""

import json
import re
from collections.abc import Iterable, Iterator

from kimi_launch.orchestrator.recipe.reading import SHIPPED, shipped_recipes
from kimi_launch.orchestrator.recipe.reference.keys import Key, keys_of
from kimi_launch.orchestrator.recipe.tensorrt_llm import IGNORED, RENAMED


def refreshed(page: str) -> str:
    """Returns the page, with new text between each pair of its markers."""
    parts = {"shipped recipes": _shipped(), "keys": _keys(), "TensorRT-LLM's keys": _tensorrt_llm_keys()}
    for name, lines in parts.items():
        start, end = f"<!-- {name}: written by `make docs` -->", f"<!-- end of {name} -->"
        before, _, rest = page.partition(start)
        _, found, after = rest.partition(end)
        if not found:
            raise ValueError(f"the page needs the line {start}, and below it {end}")
        page = "\n".join([before + start, *lines, "", end + after])
    return page


def _shipped() -> Iterator[str]:
    yield from ("", "| recipe | serves |", "|---|---|")
    for name in shipped_recipes():
        summary = (SHIPPED / f"{name}.yaml").read_text().splitlines()[1]  # the comment below the line for editors
        yield f"| [`{name}`](../recipes/{name}.yaml) | {summary.removeprefix('# ').removesuffix('.')} |"


def _keys() -> Iterator[str]:
    keys = keys_of()
    yield from _table((key for key in keys if not key.kind.is_section), depth=0)
    for section in (key for key in keys if key.kind.is_section):
        yield from ("", f"### `{section.path[0]}`", "", _local_links(section.description))
        yield from _table((key for child in section.children() for key in child.walk()), depth=1)


def _tensorrt_llm_keys() -> Iterator[str]:
    yield from ("", "| its key | is read as our |", "|---|---|")
    for theirs, ours in RENAMED.items():
        yield f"| `{'.'.join(theirs)}` | `{'.'.join(ours)}` |"
    yield from ("", "These keys only tune that engine. They have no effect, and an `ignored` warning lists them.")
    yield from ("", "| section | ignored keys |", "|---|---|")
    for section in sorted({path[:-1] for path in IGNORED}):
        names = ", ".join(f"`{path[-1]}`" for path in sorted(IGNORED) if path[:-1] == section)
        title = f"`{'.'.join(section)}`" if section else "The top level"
        yield f"| {title} | {names} |"


def _table(keys: Iterable[Key], depth: int) -> Iterator[str]:
    yield from ("", "| key | default | meaning |", "|---|---|---|")
    for key in keys:
        meaning, _, derived = _local_links(key.description).partition(" Default: ")
        default = derived.removesuffix(".") or ("required" if meaning.endswith(" Required.") else _default(key))
        meaning = meaning.removesuffix(" Required.")
        if key.kind.choices:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in key.kind.choices)}."
        yield f"| `{'.'.join(key.path[depth:])}` | {default} | {meaning.removesuffix('.')} |"


def _default(key: Key) -> str:
    default = key.field.default
    if key.field.is_required():
        return "required"
    if isinstance(default, str):
        return f"`{default}`" if default else "empty"
    if isinstance(default, int | float):
        return f"`{json.dumps(default)}`"
    return "" if key.kind.is_section else "none"


def _local_links(text: str) -> str:
    return re.sub(r"\]\(recipes\.md#", "](#", text)
