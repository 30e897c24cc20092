"""A tier gives up its state snapshots in this order."""

from collections import OrderedDict
from collections.abc import Iterator
from heapq import merge
from itertools import chain
from operator import itemgetter

from kimi_launch.workers.kv_cache.prefix_tree import Node, Priority


class SnapshotEvictionOrder:
    """Superseded snapshots go first, and then the least recently used, on a clock that counts requests.

    One of high priority has a head start of two requests for each snapshot that the tier holds. It thus outlasts the
    others, but the conversations that have ended do not keep the tier for ever.
    """

    def __init__(self, capacity: int) -> None:
        self.now = 0
        self.changed = False  # Whoever watches the order clears this.
        self._head_start = 2 * capacity
        self._queues: list[OrderedDict[Node, int]] = [OrderedDict() for _ in Priority]  # with the time of last use

    def touch(self, node: Node) -> None:
        self.remove(node)
        self._queues[node.priority][node] = self._time_for(node.priority)

    def remove(self, node: Node) -> None:
        self.changed = True
        for queue in self._queues:
            queue.pop(node, None)

    def __iter__(self) -> Iterator[Node]:
        return (node for node, _ in self._with_times())

    def next_victim(self, priority: Priority) -> Node | None:
        """Returns the snapshot that is to make room for one of that priority, if any should."""
        node, time = next((each for each in self._with_times() if not each[0].state_ref_count), (None, 0))
        return node if time <= self._time_for(priority) else None

    def _time_for(self, priority: Priority) -> int:
        return self.now + (self._head_start if priority is Priority.HIGH else 0)

    def _with_times(self) -> Iterator[tuple[Node, int]]:
        superseded, low, high = (queue.items() for queue in self._queues)
        return chain(superseded, merge(low, high, key=itemgetter(1)))
