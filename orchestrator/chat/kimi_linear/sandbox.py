"""This module sets Jinja up as transformers does for chat templates, with limits on a render's time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_CHARS = 2**25  # many times the text of a million tokens
MAX_SECONDS = 10.0  # of the rendering thread's CPU time
MAX_BITS = 2**16  # of a product or a power

_DEADLINE = "the deadline"  # no template can spell a name with a space


class Refusal(TemplateError):
    """The template called `raise_exception`."""


class Sandbox(ImmutableSandboxedEnvironment):
    """The sandbox is the Jinja environment in which a checkpoint's untrusted template runs."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        self.filters.update({"tojson": _tojson, "size limit": _small, "time limit": _timed})
        self.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))

    def build(self, tree: nodes.Template) -> Template:
        return self.from_string(_Limits().visit(tree).set_environment(self))

    def run(self, template: Template, variables: Mapping[str, Any]) -> str:
        return self.concat(template.generate({**variables, _DEADLINE: time.thread_time() + MAX_SECONDS}))

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        """Jinja joins the output of macros and blocks with this too."""
        kept, size = [], 0
        for part in parts:
            _check_size(size := size + len(part))
            kept.append(part)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time(context)
        return _small(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > MAX_BITS:
                raise SecurityError("a number is too large")
        else:
            for sequence, times in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(times, int):
                    _check_size(len(sequence) * times)
        return super().call_binop(context, operator, left, right)


def filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Limits(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = filtered(node.iter, "time limit")  # type: ignore[arg-type]
        return node

    def visit_Add(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return filtered(node, "size limit")

    visit_Concat = visit_Add


class _Generation(Extension):
    """`{% generation %}` marks the text to train on, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _check_size(size: int) -> None:
    if size > MAX_CHARS:
        raise SecurityError(f"it wrote more than {MAX_CHARS:,} characters")


def _check_time(context: Context) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise SecurityError(f"it ran for more than {MAX_SECONDS:g} s")


def _small(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@pass_context
def _timed(context: Context, members: Iterable[Any]) -> Iterator[Any]:
    for member in members:
        _check_time(context)
        yield member


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise Refusal(str(message))
