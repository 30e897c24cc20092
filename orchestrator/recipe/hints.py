"""This module finds the key that was meant by an unknown one: a key of the same meaning, a misspelt one, or none."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from kimi_launch.orchestrator.recipe.document import KeyPath
from kimi_launch.orchestrator.recipe.foreign_flags import NO_EQUIVALENT, flag_named
from kimi_launch.orchestrator.recipe.tensorrt_llm import IGNORED, LACKING

_OTHER_NAMES = {
    "pp_layer_partition": "pp_partition",
    "context_servers": "disaggregation.prefill",
    "generation_servers": "disaggregation.decode",
}


class Hint(NamedTuple):
    """A hint is the key to write instead, if there is one, and what else the author should know."""

    key: str | None = None
    remark: str = ""
    is_foreign: bool = False


def hint_for(path: KeyPath, ours: Sequence[KeyPath]) -> Hint:
    name = path[-1][:80].lstrip("-").replace("-", "_")
    if flag := flag_named(".".join((*path[:-1], name))) or flag_named(name):
        return Hint(flag.key, flag.caveat, is_foreign=flag.key.rpartition(".")[2] != path[-1])
    if name in NO_EQUIVALENT:
        return Hint(remark=NO_EQUIVALENT[name], is_foreign=True)
    if (*path[:-1], name) in IGNORED or (*path[:-1], name) in LACKING:
        return Hint(".".join((*path[:-1], name)))
    return Hint(_OTHER_NAMES.get(name) or _misplaced_key(name.lower(), path[:-1], ours))


def _misplaced_key(name: str, section: KeyPath, keys: Sequence[KeyPath]) -> str | None:
    """Returns a key of this section that is a slip away, or else a key of another section with the same name.

    A slip is one letter, or two in a long name. A key that merely looks alike means something else.
    """

    def distance(key: KeyPath) -> int:
        stem = key[-1].removeprefix("enable_").removesuffix("_size").removesuffix("_s")
        return 0 if name == stem else _letters_apart(name, key[-1])

    slip = (len(name) > 3) + (len(name) > 11)
    near = sorted((key for key in keys if key[:-1] == section and distance(key) <= slip), key=distance)
    elsewhere = [key for key in keys if name in (key[-1], "_".join(key).replace("_config", ""))]
    return next(map(".".join, near + elsewhere), None)


def _letters_apart(one: str, other: str) -> int:
    return max(len(one), len(other)) - sum(run.size for run in SequenceMatcher(None, one, other).get_matching_blocks())
