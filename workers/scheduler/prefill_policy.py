"""The prefill policy decides how much of a step goes to prefills, and to which.

Within a priority, the prompt with the fewest tokens left goes first, so an agent's cached turn passes a cold prompt.
The oldest is overdue once enough has passed it. It is then admitted first and gets half of each step, so none starves.
"""

from collections.abc import Collection, Iterator
from operator import attrgetter

from kimi_launch.workers.scheduler.dp_balance import PrefillBalancer
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Load, SchedulerOutput

OVERDUE_STEPS = 4  # The oldest prompt is overdue when others have had this many full steps' worth of tokens.
ADMISSIONS_A_STEP = 16  # So many admissions count as one such step, however short their prompts.
# Every chunk reads and expands its whole context, so beyond this one the chunks beside streams grow in proportion.
LONG_CONTEXT = 65536
# A prompt is cut into so many chunks for each pipeline stage, so that the stages work on it at once. But every chunk
# reads the weights, so none is cut below the second number.
CHUNKS_A_STAGE, MIN_PIPELINED_CHUNK = 2, 2048


class PrefillPolicy:
    """The policy sizes each step's prefill, and orders the prompts that wait or are being prefilled."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._balancer = PrefillBalancer(settings) if settings.parallel_config.dp_size > 1 else None
        self._num_served = 0.0  # This is the clock by which prompts age, in tokens.

    def note_queued(self, state: RequestState) -> None:
        state.overdue_at = self._num_served + OVERDUE_STEPS * self._settings.max_num_tokens

    def note_admitted(self) -> None:
        self._num_served += self._settings.max_num_tokens / ADMISSIONS_A_STEP

    def note_loads(self, plan: SchedulerOutput, loads: Load[list[int]]) -> None:
        assert self._balancer is not None
        num_prompts = sum(map(bool, loads.prefill_backlog))
        self._balancer.note_loads(plan, loads, self._size(sum(loads.num_streams), num_prompts))

    def allowance(self, num_streams: int, num_waiting: int, prefilling: Collection[RequestState]) -> int:
        """Returns the tokens that the next step's prefills may take. The replicas have agreed on it."""
        if self._balancer:
            return self._balancer.allowance
        context = max((state.blocks.num_computed_tokens for state in prefilling), default=0)
        return self._size(num_streams, num_waiting + len(prefilling), context)

    def admission_order(
        self, waiting: list[RequestState], prefilling: Collection[RequestState]
    ) -> Iterator[RequestState]:
        """Yields waiting requests, until the prompts ahead of the next would fill a step. The caller may admit each."""
        states = list(dict.fromkeys([*prefilling, *waiting]))
        overdue, num_ahead = self._overdue(states), 0
        if overdue and overdue.admitted_at is None:
            yield overdue
        for state in sorted(states, key=shortest_first):
            if state.admitted_at is None and state is not overdue:
                yield state
            if state.admitted_at is not None:
                num_ahead += state.num_tokens_left
            if num_ahead >= self._settings.max_num_tokens:
                return

    def share(self, ready: list[RequestState], allowance: int, room: int) -> Iterator[tuple[RequestState, int]]:
        """Yields each prompt that runs in this step, with its tokens. `room` is what the streams have left of it."""
        overdue, left = self._overdue(ready), min(allowance, room)
        ordered = sorted(ready, key=shortest_first)
        if overdue and self._must_fit(overdue):  # Nothing else starts until a step can hold it.
            ordered = [overdue] + [
                state for state in ordered if state is not overdue and overdue.num_tokens_left <= room
            ]
        reserved = min(overdue.num_tokens_left, (left + 1) // 2) if overdue else 0
        for state in ordered:
            if state is overdue:
                reserved = 0
            num_tokens = min(state.num_tokens_left, left - reserved, self._largest_chunk(state))
            if num_tokens > 0 and self._must_fit(state):
                num_tokens = state.num_tokens_left if state.num_tokens_left <= room else 0
            if num_tokens > 0:
                left, room = left - num_tokens, room - num_tokens
                self._num_served += num_tokens
                state.overdue_at += num_tokens  # Its own tokens do not age it.
                yield state, num_tokens

    def _size(self, num_streams: int, num_prompts: int, context: int = 0) -> int:
        """Keeps the streams' tokens coming, unless more requests wait for their first token than are streaming."""
        settings = self._settings
        if not num_streams:
            return settings.max_num_tokens
        growth = max(num_prompts // num_streams, context / LONG_CONTEXT, 1)
        return min(int(settings.max_mixed_prefill_tokens * growth), settings.max_num_tokens)

    def _largest_chunk(self, state: RequestState) -> int:
        num_stages = self._settings.parallel_config.pp_size
        if num_stages == 1:
            return state.num_tokens_left
        uncached = len(state.token_ids) - (state.num_cached_tokens or 0) if state.started else state.num_tokens_left
        return -(-uncached // max(min(CHUNKS_A_STAGE * num_stages, uncached // MIN_PIPELINED_CHUNK), 1))

    def _overdue(self, states: list[RequestState]) -> RequestState | None:
        oldest = min(states, key=attrgetter("urgency"), default=None)
        return oldest if oldest and oldest.overdue_at <= self._num_served else None

    def _must_fit(self, state: RequestState) -> bool:
        """A preempted request may have outgrown a whole step, and is then chunked whatever the setting."""
        return not self._settings.enable_chunked_prefill and state.num_tokens_left <= self._settings.max_num_tokens


def shortest_first(state: RequestState) -> tuple[int, int, int]:
    priority, arrival = state.urgency
    return priority, state.num_tokens_left, arrival
