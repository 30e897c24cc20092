"""A fact is a public name with a short description of it, such as a type or a default."""

import io
import json
import re
import runpy
import sys
from contextlib import redirect_stdout
from unittest.mock import patch

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def fields(path, value, words=()):
    """Each field of a JSON value with its type, or None if it is null. The fields in `words` give their values too."""
    found = {path: _TYPES.get(type(value))}
    if isinstance(value, dict):
        parts = [(f"{path}.{name}", part) for name, part in value.items()]
    elif isinstance(value, list):
        parts = [(f"{path}[]", part) for part in value]
    else:
        parts = []
        if value is not None and path.rpartition(".")[2] in words:
            found[f"{path} = {value}"] = "value"
    for name, part in parts:
        for field, kind in fields(name, part, words).items():
            found[field] = kind or found.get(field)
    return found


def broken(released, today):
    """The released facts that no longer hold. A null says nothing about a field's type."""
    gone = [f"{name} is gone" for name in released if name not in today]
    known = [name for name in released if released[name] and today.get(name)]
    changed = [name for name in known if not _holds(released[name], today[name])]
    return gone + [f"{name} was {released[name]}, is {today[name]}" for name in changed]


def _holds(released, today):
    """A command may come to require fewer of its options, since every line that worked still does."""
    then, now = (re.fullmatch(r"a command with (\d+) required", str(fact)) for fact in (released, today))
    return int(now[1]) <= int(then[1]) if then and now else released == today


def save(folder, topic, facts):
    (folder / "surface").mkdir(exist_ok=True)
    (folder / "surface" / f"{topic}.json").write_text(json.dumps(facts, indent=0, sort_keys=True) + "\n")


def kimi_launch_command(*arguments):
    """The exit status and output of `python -m kimi_launch`, run in this process."""
    status = 0
    with patch.object(sys, "argv", ["kimi-launch", *map(str, arguments)]), redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module("kimi_launch", run_name="__main__")
        except SystemExit as exit_:
            status = exit_.code
    return status, output.getvalue()
