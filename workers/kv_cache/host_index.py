"""The host tier's index lists the prefixes in the ranks' host buffers, so that a later start can take them over.

A node has its host copy only once every rank has written it, and loses it before that room is used again. So the
books are true of the buffers whenever they are not in the middle of a change.
"""

from dataclasses import dataclass, replace

from kimi_launch.workers.kv_cache.allocators import packed
from kimi_launch.workers.kv_cache.prefix_tree import Node
from kimi_launch.workers.step import HostCopy


@dataclass(frozen=True)
class HostIndex:
    """This is the part of a prefix tree that the host holds. It is flat, since a deep tree cannot be pickled."""

    entries: list[tuple[int | None, Node]]  # each after its parent, with that parent's place
    snapshots: list[int]  # the places of those that have a snapshot, in the order of eviction

    def nodes(self) -> list[Node]:
        """Returns new nodes that know their parents, in the order of `entries`."""
        nodes: list[Node] = []
        for parent, node in self.entries:
            nodes.append(replace(node, parent=None if parent is None else nodes[parent], children={}))
        return nodes

    def copies(self) -> list[HostCopy]:
        pages = [node.host_pages.copy for _, node in self.entries if node.host_pages]
        return pages + [node.host_state for _, node in self.entries if node.host_state is not None]


def index_of(nodes: list[Node], snapshots: list[Node]) -> HostIndex:
    """Takes a tree's nodes, parents first, and those with a snapshot on the host."""
    whole: set[Node | None] = {None}  # The host has their pages, and all before them.
    for node in nodes:
        if node.host_pages and node.parent in whole:
            whole.add(node)
    snapshots = [node for node in snapshots if node in whole]
    wanted: set[Node | None] = set(snapshots)
    for node in reversed(nodes):
        if node in wanted:
            wanted.add(node.parent)
    places = {node: place for place, node in enumerate(node for node in nodes if node in wanted)}
    entries = [(places[node.parent] if node.parent else None, _off_the_device(node)) for node in places]
    return HostIndex(entries, [places[node] for node in snapshots])


def _off_the_device(node: Node) -> Node:
    return replace(node, parent=None, children={}, pages=packed(), slot=None, ref_count=0, state_ref_count=0)
