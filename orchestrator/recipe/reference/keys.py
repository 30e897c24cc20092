"""This module lists the schema's keys as plain data, with their docstrings."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from kimi_launch.orchestrator.recipe.document import KeyPath
from kimi_launch.orchestrator.recipe.schema import DRAFTERS, Recipe, drafter_name


@dataclass(frozen=True)
class Kind:
    """A kind is a key's type annotation, taken apart into its base type and its rules."""

    base: Any  # without `Annotated` and `| None`
    rules: tuple[Any, ...]  # its bounds, and its validators' functions

    @staticmethod
    def of(annotation: Any, notes: Sequence[Any] = ()) -> "Kind":
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return Kind.of(arguments[0], (*arguments[1:], *notes))
        if origin in (Union, UnionType):
            (only,) = (argument for argument in arguments if argument is not NoneType)
            return Kind.of(only, notes)
        rules = [rule for note in notes for rule in (note.metadata if isinstance(note, FieldInfo) else [note])]
        return Kind(annotation, tuple(getattr(rule, "func", rule) for rule in rules))

    @property
    def choices(self) -> tuple[str, ...]:
        if drafter_name in self.rules:
            return DRAFTERS
        return get_args(self.base) if get_origin(self.base) is Literal else ()

    @property
    def is_section(self) -> bool:
        return get_origin(self.base) is None and issubclass(self.base, BaseModel)


@dataclass(frozen=True)
class Key:
    """This is one key of the recipe, with its type and its description."""

    path: KeyPath
    kind: Kind
    field: FieldInfo
    description: str  # Markdown

    def children(self) -> list["Key"]:
        return keys_of(self.kind.base, self.path) if self.kind.is_section else []

    def walk(self) -> Iterator["Key"]:
        yield self
        for child in self.children():
            yield from child.walk()


def keys_of(section: type[BaseModel] = Recipe, path: KeyPath = ()) -> list[Key]:
    texts = _docstrings(section)
    return [
        Key((*path, name), Kind.of(field.annotation, field.metadata), field, texts.get(name, ""))
        for name, field in section.model_fields.items()
    ]


def _docstrings(section: type[BaseModel]) -> dict[str, str]:
    """Returns the keys' docstrings. pydantic's `use_attribute_docstrings` would parse the source at each import."""
    definition = ast.parse(inspect.getsource(section)).body[0]
    texts = {}
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                texts[name] = " ".join(text.split())
    return texts
