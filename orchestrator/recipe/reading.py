"""This module makes a validated recipe from a file, a shipped name or a mapping, and its overrides."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kimi_launch import recipes
from kimi_launch.orchestrator.recipe.complaints import advice_to_convert, complaint, unknown_key_complaint, unknown_keys
from kimi_launch.orchestrator.recipe.document import MAX_BYTES, KeyPath, decode, parse
from kimi_launch.orchestrator.recipe.errors import RecipeError
from kimi_launch.orchestrator.recipe.ranks import fill_in_ranks
from kimi_launch.orchestrator.recipe.schema import Recipe
from kimi_launch.orchestrator.recipe.sides import SIDES, side_values
from kimi_launch.orchestrator.recipe.tensorrt_llm import RENAMED

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Recipe

SHIPPED = Path(recipes.__file__).parent
COMPLAINTS_SHOWN = 10

# Keys that may hold a path, and whether they can hold nothing else, such as a hub id.
_PATH_KEYS = {
    ("model",): False,
    ("speculative_config", "speculative_model"): False,
    ("kernels", "tuning"): True,
    ("kernels", "cache_dir"): True,
    ("server", "api_key_file"): True,
    ("server", "api_keys_file"): True,
    ("server", "tls", "cert_file"): True,
    ("server", "tls", "key_file"): True,
}


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags that were passed, as `values` for `read_recipe`."""
    return {key: value for key, value in flags.items() if value is not None}


def read_recipe(
    source: RecipeSource, overrides: Sequence[str] = (), *, values: Mapping[str, Any] | None = None
) -> Recipe:
    """Reads and validates a recipe.

    `overrides` are `dotted.key=YAML` texts, and `values` maps dotted keys to values, applied after them. Paths in a
    file are relative to that file; all others are relative to the working folder.
    """
    tree, origins = _read_source(source)
    fill_in_ranks(tree)  # before the overrides too, so that one which regroups the experts keeps the ranks
    changes = [(*_parse_override(text), f"--set {text[:80]}") for text in overrides]
    changes += [(tuple(key.split(".")), value, key) for key, value in (values or {}).items()]
    for path, value, origin in changes:
        _assign(tree, path, value)
        origins = {key: where for key, where in origins.items() if key[: len(path)] != path[: len(key)]}
        origins[path] = origin
    _normalise(tree, origins, Path.cwd())
    fill_in_ranks(tree)
    return _validate(tree, origins)


def keys_set_by(overrides: Sequence[str]) -> list[str]:
    """Returns the dotted keys that the overrides name. A recipe forgets those set to null, and derives others."""
    return [key for path, value in map(_parse_override, overrides) for key in dotted_keys(value, ".".join(path))]


def dotted_keys(value: Any, key: str = "") -> Iterator[str]:
    """Yields the key of each value within nested sections."""
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from dotted_keys(inner, f"{key}.{name}" if key else name)
    else:
        yield key


def with_defaults(recipe: Recipe) -> dict[str, Any]:
    """Returns every key's value, in a form that means the same when it is read again."""
    values = recipe.model_dump(mode="json")
    if "max_num_tokens" not in recipe.moe_config.model_fields_set:
        values["moe_config"]["max_num_tokens"] = None  # written out, its default could no longer be raised
    if recipe.speculative_config and "speculative_model" not in recipe.speculative_config.model_fields_set:
        values["speculative_config"]["speculative_model"] = None  # its default follows the model
    return values


def _validate(tree: dict[str, Any], origins: Mapping[KeyPath, str]) -> Recipe:
    unknown = list(islice(unknown_keys(tree), COMPLAINTS_SHOWN + 1))
    lines = [_origin(origins, path) + unknown_key_complaint(path) for path in unknown]
    try:
        recipe = Recipe.model_validate(tree)
    except ValidationError as invalid:
        lines += _complaints(invalid, origins)
    else:
        for role in SIDES if recipe.disaggregation else ():
            try:
                Recipe.model_validate(side_values(recipe, role))
            except ValidationError as invalid:
                lines += _complaints(invalid, origins, ("disaggregation", role))
    if len(lines) > COMPLAINTS_SHOWN:
        lines = [*lines[:COMPLAINTS_SHOWN], "and more"]
    if lines:
        raise RecipeError("\n".join([*lines, *advice_to_convert(unknown)]))
    return recipe


def _complaints(invalid: ValidationError, origins: Mapping[KeyPath, str], section: KeyPath = ()) -> Iterator[str]:
    for error in invalid.errors():
        error["loc"] = (*section, *error["loc"])
        yield _origin(origins, tuple(map(str, error["loc"]))) + complaint(error)


def _read_source(source: RecipeSource) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """Returns the recipe's values, and where each key was written."""
    if isinstance(source, Recipe):
        return source.model_dump(exclude_unset=True), {}
    if isinstance(source, Mapping):
        return copy.deepcopy(dict(source)), {}
    name = os.fspath(source)
    path = _find(name)
    try:
        with path.open("rb") as file:
            document = parse(decode(file.read(MAX_BYTES + 1), name), name)
    except OSError as error:
        raise RecipeError(f"cannot read recipe {name}: {error.strerror}") from None
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "is not a list of `key: value` lines"
        raise RecipeError(f"{name} {found}; start from a shipped recipe, in {SHIPPED}")
    origins = {key: f"{name}, line {line}" for key, line in document.lines.items()}
    _normalise(document.value, origins, path.absolute().parent)
    return document.value, origins


def _find(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    # `recipes/demo.yaml` names a shipped recipe outside a clone too.
    shipped = name.removeprefix("recipes/").removesuffix(".yaml")
    if shipped in shipped_recipes():
        return SHIPPED / f"{shipped}.yaml"
    found = "is a folder; pass a model with --model" if os.path.isdir(path) else "does not exist"
    raise RecipeError(f"recipe {name} {found}. Give a YAML file, or one of: {', '.join(shipped_recipes())}")


def _parse_override(text: str) -> tuple[KeyPath, Any]:
    key, equals, value = text.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise RecipeError(f"--set {text[:80]}: write it as dotted.key=value, such as max_batch_size=8")
    return path, parse(value, f"--set {key}").value


def _assign(tree: dict[str, Any], path: KeyPath, value: Any) -> None:
    for name in path[:-1]:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    tree[path[-1]] = copy.deepcopy(value)


def _section_of(tree: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    """Returns the section that holds the key, or an empty one."""
    for name in path[:-1]:
        tree = tree[name] if isinstance(tree.get(name), dict) else {}
    return tree


def _normalise(tree: dict[str, Any], origins: dict[KeyPath, str], folder: Path) -> None:
    """Gives keys our names, and makes paths absolute so that they mean the same on every node."""
    for role in SIDES:
        if isinstance(overlay := _section_of(tree, ("disaggregation", role)).get(role), dict):
            side = ("disaggregation", role)
            inside = {key[2:]: where for key, where in origins.items() if key[:2] == side and key != side}
            _normalise(overlay, inside, folder)
    for theirs, ours in RENAMED.items():
        if (value := _section_of(tree, theirs).pop(theirs[-1], None)) is not None:
            if origins.get(ours, "").partition(", line")[0] == origins.get(theirs, "-").partition(", line")[0]:
                raise RecipeError(f"{origins[theirs]}: {theirs[-1]} is another name for {'.'.join(ours)}; keep one")
            _assign(tree, ours, value)
            origins[ours] = origins.get(theirs, theirs[-1])
    for path, always in _PATH_KEYS.items():
        value = _section_of(tree, path).get(path[-1])
        if isinstance(value, os.PathLike):
            value, always = os.fspath(value), True
        if isinstance(value, str) and "\0" in value:
            raise RecipeError(f"{_origin(origins, path)}{'.'.join(path)} has a NUL character; remove it")
        if isinstance(value, str) and value:
            anchored = os.path.join(folder, os.path.expanduser(value))
            if always or value.startswith((".", "~")) or os.path.isdir(anchored):
                _assign(tree, path, str(Path(anchored)))


def _origin(origins: Mapping[KeyPath, str], path: KeyPath) -> str:
    """Returns where the key, or else the nearest section around it or key within it, was written."""
    around = (origins[path[:size]] for size in range(len(path), 0, -1) if path[:size] in origins)
    within = (where for key, where in origins.items() if key[: len(path)] == path)
    where = next(around, None) or next(within, None)
    return f"{where}: " if where and where != ".".join(path) else ""
