"""The requests that wait for admission are kept in order, so a step's work does not grow with their number."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from itertools import takewhile

from kimi_launch.workers.scheduler.prefill_policy import shortest_first
from kimi_launch.workers.scheduler.request import RequestState

_BRIEFLY_S = 0.002


class _Order:
    """This keeps requests sorted by a key, which must be unique and must not change while they are here."""

    def __init__(self, key: Callable[[RequestState], tuple[int, ...]]) -> None:
        self.states: list[RequestState] = []
        self._key = key

    def add(self, state: RequestState) -> None:
        insort(self.states, state, key=self._key)

    def remove(self, state: RequestState) -> None:
        del self.states[bisect_left(self.states, self._key(state), key=self._key)]


class WaitingQueue:
    """The queue holds the waiting requests by id. One whose grammar is still compiling is in none of its orders."""

    def __init__(self) -> None:
        self._by_id: dict[int, RequestState] = {}
        self._compiling: dict[int, RequestState] = {}  # in the order in which the compiler takes them
        self._by_urgency = _Order(lambda state: state.urgency)
        self._by_length = _Order(shortest_first)
        self._by_lookup = _Order(lambda state: (state.looked_up_at, state.num_tokens_left, *state.urgency))
        self._orders = self._by_urgency, self._by_length, self._by_lookup

    def __len__(self) -> int:
        return len(self._by_id)

    def values(self) -> Iterable[RequestState]:
        return self._by_id.values()

    def get(self, request_id: int) -> RequestState | None:
        return self._by_id.get(request_id)

    def add(self, state: RequestState) -> None:
        self._by_id[state.request.id] = state
        if state.compiling:
            self._compiling[state.request.id] = state
        else:
            for order in self._orders:
                order.add(state)

    def remove(self, state: RequestState) -> None:
        del self._by_id[state.request.id]
        if self._compiling.pop(state.request.id, None) is None:
            for order in self._orders:
                order.remove(state)

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def take_compiled_grammars(self) -> None:
        for state in list(takewhile(RequestState.has_grammar_ready, self._compiling.values())):
            self.remove(state)
            self.add(state)

    def wait_briefly_for_grammar(self) -> None:
        """Lets an engine that has nothing else to do wait for the compiler's thread, and not spin against it."""
        if (state := next(iter(self._compiling.values()), None)) and state.compiling:
            wait([state.compiling], timeout=_BRIEFLY_S)

    def most_urgent(self) -> RequestState | None:
        return next(iter(self._by_urgency.states), None)

    def shortest(self, count: int) -> list[RequestState]:
        return self._by_length.states[:count]

    def looked_up_before(self, version: int, count: int) -> list[RequestState]:
        """Returns up to `count` requests, those that were looked up longest ago first."""
        return [state for state in self._by_lookup.states[:count] if state.looked_up_at < version]

    def note_lookup(self, state: RequestState, num_hits: int, version: int) -> None:
        self.remove(state)
        state.num_expected_hits, state.looked_up_at = num_hits, version
        self.add(state)
