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
    # TensorRT-LLM's keys do nothing here, so one in another section cannot be what was meant.
    theirs = [key for key in (*sorted(IGNORED), *LACKING) if key[:-1] == path[:-1]]
    return Hint(_OTHER_NAMES.get(name) or _misspelt_key(name.lower(), path[:-1], [*ours, *theirs]))


def _misspelt_key(name: str, section: KeyPath, keys: Sequence[KeyPath]) -> str | None:
    """Matches by the last name alone, so that a key in the wrong section is found. The same section wins a tie.

    Only a slip of one letter counts, or of two in a long name. A key that merely looks alike means something else.
    """

    def distance(key: KeyPath) -> tuple[int, bool]:
        spellings = {key[-1], "_".join(key).replace("_config", "")}
        if key[:-1] == section:
            spellings.add(key[-1].removeprefix("enable_").removesuffix("_size").removesuffix("_s"))
        return min(_letters_apart(name, spelling) for spelling in spellings), key[:-1] != section

    nearest = min(keys, key=distance)
    return ".".join(nearest) if distance(nearest)[0] <= (len(name) > 3) + (len(name) > 11) else None


def _letters_apart(one: str, other: str) -> int:
    return max(len(one), len(other)) - sum(run.size for run in SequenceMatcher(None, one, other).get_matching_blocks())
