"""A recipe that leaves out `tensor_parallel_size` gets the fewest ranks that its other parallel sizes need."""

import math
from collections.abc import Mapping
from typing import Any

from kimi_launch.orchestrator.recipe.schema import MAX_RANKS
from kimi_launch.orchestrator.recipe.sides import SIDES

_EXPERT_KEYS = ("moe_expert_parallel_size", "moe_tensor_parallel_size")
_ATTENTION_KEYS = ("attention_dp_size", "decode_context_parallel_size")


def fill_in_ranks(tree: dict[str, Any]) -> None:
    """Writes the count into a recipe that has not been validated, and into each side that has sizes of its own."""
    if tree.get("tensor_parallel_size") is not None:
        return
    sides = tree.get("disaggregation")
    overlays = [sides.get(role) for role in SIDES] if isinstance(sides, dict) else []
    for section in (*overlays, tree):
        if not isinstance(section, dict) or section.get("tensor_parallel_size") is not None:
            continue
        if any(key in section for key in (*_EXPERT_KEYS, *_ATTENTION_KEYS)):
            values = tree | section
            ranks = math.lcm(_product(values, _EXPERT_KEYS), _product(values, _ATTENTION_KEYS))
            if 1 < ranks <= MAX_RANKS:
                section["tensor_parallel_size"] = ranks


def _product(values: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    """A value that is no count is passed over. It is either -1, for "work it out", or the schema will refuse it."""
    texts = (str(values.get(key)).strip() for key in keys)
    return math.prod(int(text) for text in texts if text.isdecimal() and len(text) < 10)
