"""A schema's demands on a string, for K3's arguments, where it is written without quotes or escapes."""

import re

from kimi_launch.orchestrator.chat.grammars.formats import FORMATS
from kimi_launch.orchestrator.chat.grammars.lark import ANY_TEXT, UnsupportedError, either, literal, regex
from kimi_launch.orchestrator.chat.grammars.schema import Node

_FLAGS = re.compile(r"\(\?[imsU]+\)")
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]|\(\?:|.", re.DOTALL)
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\z")


def raw_string(case: list[Node]) -> str | None:
    """A terminal's body for the strings that satisfy all of `case`. None if there are plainly none."""
    demands = []
    for node in case:
        for values in listed_values(node):
            if not (texts := [literal(value) for value in values if isinstance(value, str)]):
                return None
            demands.append(either(texts))
        if "pattern" in node:
            demands.append(_containing(node["pattern"]))
        if "format" in node:
            demands.append(regex(FORMATS[node["format"]]))
    least = max((node.get("minLength", 0) for node in case), default=0)
    most = min((node["maxLength"] for node in case if "maxLength" in node), default=None)
    if most is not None and most < least:
        return None
    if least or most is not None:
        demands.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return f"({' & '.join(demands) or ANY_TEXT})"


def listed_values(node: Node) -> list[list[object]]:
    """The lists of which a value must be in each."""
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
        middle = branch[starts : len(branch) - ends]
        if any(atom in (*_STARTS, *_ENDS) for atom in middle):
            raise UnsupportedError("in an argument's pattern, ^ and $ can only begin and end an alternative")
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
    """How many groups are open after each atom."""
    depths = [0]
    for atom in atoms:
        depths.append(depths[-1] + (atom in ("(", "(?:")) - (atom == ")"))
    if depths[-1] or min(depths) < 0:
        raise UnsupportedError("a pattern's parentheses do not match")
    return depths[1:]
