"""This module joins servers into one recipe: a server's nodes, its copies, and the prefill and decode sides."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kimi_launch.orchestrator.convert.notes import Notes
from kimi_launch.orchestrator.convert.server import LAYOUT_KEYS, Keys, Server, present
from kimi_launch.orchestrator.recipe import Recipe, RecipeError
from kimi_launch.orchestrator.recipe.sides import SIDES, is_shared

_PER_MACHINE = ("server.", "cluster.env.", "kv_events.")  # Copies of a server may differ in these.


def recipe_of(servers: Sequence[Server], notes: Notes) -> dict[str, Any]:
    roles = {server.role for server in servers}
    heads_without_a_side = sum(server.role is None and bool(server.is_head) for server in servers)
    if heads_without_a_side > 1 or (len(roles) > 1 and roles != set(SIDES)):
        raise RecipeError(
            "not all of these servers say whether they prefill or decode; give each a --disaggregation-mode, or the "
            "kv_role kv_producer or kv_consumer"
        )
    groups = {role: _joined([server for server in servers if server.role == role], notes) for role in roles}
    sides = [groups[role] for role in SIDES] if len(roles) > 1 else list(groups.values())
    shared = _agreed([{key: value for key, value in side.keys.items() if is_shared(key)} for side in sides], notes)
    if all(side.nodes is not None for side in sides):
        shared |= present({"cluster.nodes": sum(side.nodes or 0 for side in sides) or None})
    if len(sides) == 1 and roles != {"both"}:
        notes.remark("this is one side of prefill and decode apart, so it serves alone; give both sides together")
    if len(sides) == 1:
        shared.pop("disaggregation.transport", None)
    if "model" not in shared:
        notes.remark(f"no model is named, so it is {Recipe.model_fields['model'].default} unless you pass --model")
    overlays = [_own_keys(side, notes) for side in sides]
    tree = nested(shared)
    if len(sides) == 1:
        return tree | overlays[0]
    prefill, decode = overlays
    for key in [key for key in prefill if key in decode and key not in (*LAYOUT_KEYS, "instances")]:
        if prefill[key] == decode[key]:
            tree[key] = prefill.pop(key)
            del decode[key]
    return tree | {"disaggregation": {"prefill": prefill, "decode": decode} | tree.get("disaggregation", {})}


def nested(keys: Keys) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in keys.items():
        *sections, name = key.split(".")
        section = tree
        for step in sections:
            section = section.setdefault(step, {})
        section[name] = value
    return tree


def _joined(servers: Sequence[Server], notes: Notes) -> Server:
    """Joins the commands of one role. Each first node's command adds instances, and the other nodes' add none."""
    heads = [server for server in servers if server.is_head] or [servers[0]]
    first = heads[0]
    for server in servers:
        is_copy = any(server is head for head in heads)
        keys = [key for key in first.keys | server.keys if not key.startswith(_PER_MACHINE)]
        differing = [key for key in keys if first.keys.get(key) != server.keys.get(key)]
        if fatal := [key for key in differing if is_copy or key in LAYOUT_KEYS]:
            raise RecipeError(
                f"these commands differ in {', '.join(fatal)}, so they are neither one server's nodes nor its copies; "
                "convert one at a time, or say which prefills and which decodes with --disaggregation-mode"
            )
        notes.leave_out((f"another node's {key}" for key in differing if key in server.keys), "the first node's counts")
    if len(heads) > 1:
        notes.remark(f"{len(heads)} commands start the same server, so they become instances behind one address")
    local = _agreed(
        [{key: each.keys[key] for key in each.keys if key.startswith(_PER_MACHINE)} for each in servers], notes
    )
    return replace(
        first,
        keys={key: value for key, value in first.keys.items() if not key.startswith(_PER_MACHINE)} | local,
        instances=sum(head.instances for head in heads),
        nodes=None if any(head.nodes is None for head in heads) else sum(head.nodes or 0 for head in heads),
    )


def _agreed(candidates: Sequence[Keys], notes: Notes) -> Keys:
    """Returns the keys on which those servers that have them agree, since a recipe has one value for all."""
    merged = {key: value for keys in candidates for key, value in keys.items()}
    disputed = [key for key, value in merged.items() if any(keys.get(key, value) != value for keys in candidates)]
    if "model" in disputed:
        raise RecipeError("these servers have different models, and a recipe has one")
    notes.leave_out(disputed, "the servers have different values, and a recipe has one for all")
    return {key: value for key, value in merged.items() if key not in disputed}


def _own_keys(side: Server, notes: Notes) -> dict[str, Any]:
    if "max_batch_size" not in side.keys:
        default = Recipe.model_fields["max_batch_size"].default
        notes.remark(f"no limit on running requests is given, and our max_batch_size of {default} is far below theirs")
    if side.keys.get("moe_expert_parallel_size") == 1:
        notes.remark(
            "moe_expert_parallel_size: 1 cuts each expert by width, as the input does; our default is whole experts"
        )
    own = {key: value for key, value in side.keys.items() if not is_shared(key)}
    return nested(present({"instances": side.instances if side.instances > 1 else None}) | own)
