"""This module renders a checkpoint's Jinja chat template so that only its own markers become special ids.

A caller's text is not escaped, since a filter or a join could undo any escape. Instead each marker in the
template's source is swapped for a stand-in with a secret that is drawn anew for each render, and only
stand-ins become ids.
"""

import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from kimi_launch.orchestrator.chat.conversation import Json
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.kimi_linear.sandbox import Refusal, Sandbox, filtered
from kimi_launch.orchestrator.tokenizer.vocabulary import NAMES_FILE, Vocabulary
from kimi_launch.workers.spec.config_file import read_json_object
from kimi_launch.workers.spec.errors import LaunchError

TEMPLATE_FILE = "chat_template.jinja"
MAX_SOURCE_BYTES = 2**20

_SECRET = "the secret"  # no template can spell a name with a space
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def new_secret() -> str:
    """Returns digits, because they pass unchanged through `trim`, `upper`, `tojson` and the like."""
    return f"{secrets.randbits(128):039d}"


class ChatTemplate:
    """A chat template is compiled once, and may be rendered from several threads."""

    def __init__(self, source: str, vocabulary: Vocabulary, named_tokens: Mapping[str, str]) -> None:
        self._ids = vocabulary.special_ids
        self._named_tokens = named_tokens
        self.markers = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._sandbox = Sandbox()
        self._sandbox.filters["own markers"] = self._own_markers
        self._template = self._sandbox.build(_OwnMarkers(self.markers).visit(self._sandbox.parse(source)))

    def render(self, variables: Json, extra: Json) -> list[str | int]:
        """Returns text and special ids. `extra` is the request's `chat_template_kwargs`. Raises `InvalidRequest`."""
        for name in extra:
            if name in variables or name in _NAMED_TOKENS or name in self._sandbox.globals:
                raise InvalidRequest(f"chat_template_kwargs.{name}", "the server sets this variable")
        secret = new_secret()
        stand_in = re.compile(f"{secret}([0-9]+):{secret}")
        named = {name: self._disguise(text, secret) for name, text in self._named_tokens.items()}
        try:
            text = self._sandbox.run(self._template, {**extra, **named, **variables, _SECRET: secret})
        except Exception as error:  # a template is a program, and can fail in any of Python's ways
            names = {str(token): name for name, token in self._ids.items()}
            reason = stand_in.sub(lambda match: names.get(match[1], ""), str(error))
            verb = "refuses them" if isinstance(error, Refusal) else "failed on them"
            raise InvalidRequest("messages", f"the model's chat template {verb}: {reason:.500}") from None
        return [int(part) if place % 2 else part for place, part in enumerate(stand_in.split(text)) if part]

    @pass_context
    def _own_markers(self, context: Context, text: str) -> str:
        return self._disguise(text, context[_SECRET])

    def _disguise(self, text: str, secret: str) -> str:
        return self.markers.sub(lambda match: f"{secret}{self._ids[match[0]]}:{secret}", text)


class _OwnMarkers(NodeTransformer):
    """This pass sends each of the template's literals that spells a marker through the filter that disguises it."""

    def __init__(self, markers: re.Pattern[str]) -> None:
        self._markers = markers

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        return self._literal(node, node.value)

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        return self._literal(node, node.data)

    def _literal(self, node: nodes.Expr, value: Any) -> nodes.Node:
        if isinstance(value, str) and self._markers.search(value):
            return filtered(nodes.Const(value, lineno=node.lineno), "own markers")
        return node


def read_template(folder: Path, vocabulary: Vocabulary) -> ChatTemplate | None:
    """Returns None if the checkpoint ships none. As in transformers, the file outranks the tokenizer's config."""
    path, config_path = folder / TEMPLATE_FILE, folder / NAMES_FILE
    config = read_json_object(config_path) if config_path.exists() else {}
    if path.exists() or path.is_symlink():
        source = _read_source(path)
    elif (configured := config.get("chat_template")) is not None:
        path, source = config_path, _default_source(configured, config_path)
    else:
        return None
    named = {name: config.get(name) for name in _NAMED_TOKENS}
    spelled = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    try:
        return ChatTemplate(source, vocabulary, {name: text for name, text in spelled.items() if isinstance(text, str)})
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        reason = str(error).partition("\n")[0]
        raise LaunchError(f"the chat template in {path} does not compile{line}: {reason}") from None


def _read_source(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise LaunchError(f"{path} is larger than the limit of {MAX_SOURCE_BYTES // 2**20} MiB; download it again")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}; is this a whole checkpoint?") from None
    except UnicodeDecodeError:
        raise LaunchError(f"{path} is not UTF-8 text; download it again") from None


def _default_source(configured: Any, path: Path) -> str:
    if isinstance(configured, list):
        defaults = (each for each in configured if isinstance(each, dict) and each.get("name") == "default")
        configured = next(defaults, {}).get("template")
    if not isinstance(configured, str):
        raise LaunchError(f"{path}: chat_template must be a string, or a list with a template named `default`")
    return configured
