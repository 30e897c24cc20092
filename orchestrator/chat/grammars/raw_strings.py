"""This module writes a schema's rules for a string that has no quotes or escapes, as in K3's arguments."""

import re

from kimi_launch.orchestrator.chat.grammars.formats import FORMATS
from kimi_launch.orchestrator.chat.grammars.lark import ANY_TEXT, UnenforceableError, either, literal, regex
from kimi_launch.orchestrator.chat.grammars.schema import Node

_FLAGS = re.compile(r"\(\?[imsU]+\)")
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]|\(\?:|.", re.DOTALL)
_DEPTH_CHANGES = {"(": 1, "(?:": 1, ")": -1}
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")


def raw_string(case: list[Node]) -> str | None:
    """Returns a terminal's body for the strings that satisfy all of `case`, or None if there are plainly none."""
    conditions = []
    for node in case:
        for values in listed_values(node):
            if not (texts := [literal(value) for value in values if isinstance(value, str)]):
                return None
            conditions.append(either(texts))
        if "pattern" in node:
            conditions.append(_containing(node["pattern"]))
        if "format" in node:
            conditions.append(regex(FORMATS[node["format"]]))
    least = max((node.get("minLength", 0) for node in case), default=0)
    most = min((node["maxLength"] for node in case if "maxLength" in node), default=None)
    if most is not None and most < least:
        return None
    if least or most is not None:
        conditions.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return f"({' & '.join(conditions) or ANY_TEXT})"


def listed_values(node: Node) -> list[list[object]]:
    """Returns the lists from `enum` and `const`. A value must be in each of them."""
    return [*([node["enum"]] if "enum" in node else []), *([[node["const"]]] if "const" in node else [])]


def _containing(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, where a terminal matches all of it."""
    flags = match.group() if (match := _FLAGS.match(pattern)) else ""
    return either(_unanchored(_ATOM.findall(pattern, len(flags)), flags))


def _unanchored(atoms: list[str], flags: str) -> list[str]:
    options = []
    pending = _branches(atoms)
    while pending:
        branch = pending.pop()
        if branch[:1] in (["("], ["(?:"]) and branch[1:2] != ["?"] and _depths(branch).index(0) == len(branch) - 1:
            pending += _branches(branch[1:-1])
            continue
        starts, ends = bool(branch) and branch[0] in _STARTS, bool(branch) and branch[-1] in _ENDS
        middle = branch[1:] if starts else branch
        if ends:
            middle = middle[:-1]
        if any(atom in (*_STARTS, *_ENDS) for atom in middle):
            raise UnenforceableError("in an argument's pattern, ^ and $ can only begin and end an alternative")
        options.append(f"{'' if starts else ANY_TEXT} {regex(flags + ''.join(middle))} {'' if ends else ANY_TEXT}")
    return options


def _branches(atoms: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for atom, depth in zip(atoms, _depths(atoms), strict=True):
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    return branches


def _depths(atoms: list[str]) -> list[int]:
    """Returns how many groups are open after each atom."""
    depths = [0]
    for atom in atoms:
        depths.append(depths[-1] + _DEPTH_CHANGES.get(atom, 0))
    if depths[-1] or min(depths) < 0:
        raise UnenforceableError("a pattern's parentheses do not match")
    return depths[1:]
