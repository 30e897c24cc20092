"""The routing policy gives a request to the replica on which it costs least. Every cost is in tokens of prefill.

The weights are rough ratios for K3 on GPUs. `benchmarks/routing.py` shows what they lead to.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from kimi_launch.orchestrator.controller.routing.conversations import Conversations, Turn
from kimi_launch.orchestrator.controller.routing.prefix_index import PrefixIndex
from kimi_launch.workers.kv_cache.hashing import DIGEST_BYTES, event_hashes
from kimi_launch.workers.messages import EngineCoreOutputs, Request
from kimi_launch.workers.spec.settings import EngineSettings

CONTEXT_WEIGHT = 1 / 128  # Reading a token of another request's context in each step of an answer costs this much.
ANSWER_STEPS = 8  # An answer takes about as long as this many full steps of prefill.
CONVERSATION_TOKENS = 4096  # Each active conversation will bring turns to wait for, and grow.
SHARED_PAGES_WEIGHT = 1 / 4  # Cached pages with no snapshot save nothing now, but the next such prompt will hit.
IDLE_PAGES_WEIGHT = 1 / 4  # This is the chance that pages are wanted again, if no active conversation has them.
MAX_COMPARED_PREFILLS = 8  # on each replica


@dataclass(slots=True)
class _Load:
    """This is what a replica has been given and has not finished. Its own statistics would lag behind a burst."""

    contexts: dict[int, int] = field(default_factory=dict)  # each request's prompt tokens, by id
    context_tokens: int = 0
    prefills: dict[int, tuple[int, bytes]] = field(default_factory=dict)  # the uncached tokens and the block hashes
    prefill_tokens: int = 0
    used_pages: int = 0
    last_chosen: int = 0  # Replicas that cost the same take turns.

    def end_prefill(self, request_id: int) -> None:
        if prefill := self.prefills.pop(request_id, None):
            self.prefill_tokens -= prefill[0]


@dataclass(slots=True)
class _Lookup:
    """This is what the replicas have of one prompt. All its choices use it."""

    prompt: object
    resumable: list[int]  # tokens that each replica has cached or is about to
    paged: list[int]
    home: int | None  # the replica of the conversation's previous turn


class RoutingPolicy:
    """The policy weighs the prefill that a replica would need, the wait that it would add, and what it would evict.

    It chooses among the replicas of one role's instances, which it numbers from 0.
    """

    def __init__(self, settings: EngineSettings, num_pages: int, num_instances: int = 1) -> None:
        self.num_replicas = num_instances * settings.parallel_config.dp_size
        self.settings = settings
        self._capacity = num_pages * settings.parallel_config.dcp_size * settings.tokens_per_block
        self._index = PrefixIndex(self.num_replicas, settings.tokens_per_block)
        self._conversations = Conversations(self.num_replicas)
        self._loads = [_Load() for _ in range(self.num_replicas)]
        self._lookup: _Lookup | None = None
        self._num_chosen = 0

    def choose(self, request: Request, now_s: float, candidates: Sequence[int] | None = None) -> int:
        """Returns the request's replica, by default of all. It is part of that one's load until `note_ended`."""
        lookup, tokens = self._lookup, len(request.prompt)
        candidates = candidates or range(self.num_replicas)
        if request.sampling.choice and lookup and lookup.prompt is request.prompt:
            replica = self._cheapest(request, lookup, candidates)
        else:
            blocks = event_hashes(request.block_hashes)
            previous = self._conversations.take_previous(request.session, blocks, now_s)
            lookup = self._lookup = self._look_up(request, blocks, previous)
            replica = lookup.home = self._cheapest(request, lookup, candidates)
            turn = Turn(replica, blocks[-1] if blocks else None)
            self._conversations.add(turn, request.session, tokens, now_s, follows=previous is not None)
        load, uncached = self._loads[replica], tokens - (0 if request.score_prompt else lookup.resumable[replica])
        lookup.resumable[replica] = lookup.paged[replica] = self._reusable_tokens(request)
        self._num_chosen = load.last_chosen = self._num_chosen + 1
        load.contexts[request.id], load.prefills[request.id] = tokens, (uncached, request.block_hashes)
        load.context_tokens += tokens
        load.prefill_tokens += uncached
        return replica

    def note_outputs(self, replica: int, report: EngineCoreOutputs) -> None:
        load = self._loads[replica]
        if report.prefix_cache_reset:
            self._index.clear(replica)
        self._index.record(replica, report.events)
        load.used_pages = report.scheduler_stats.used_pages
        if load.prefills:
            for output in report.outputs:
                if output.token_ids:
                    load.end_prefill(output.request_id)
            for offer in report.kv_offers:
                if offer.slot is not None:
                    load.end_prefill(offer.request_id)

    def note_ended(self, replica: int, request_id: int) -> None:
        load = self._loads[replica]
        load.end_prefill(request_id)
        load.context_tokens -= load.contexts.pop(request_id)

    def cached_tokens(self, replica: int, request: Request) -> int:
        """Returns the prompt's tokens from which the replica could resume now."""
        usable = self._reusable_tokens(request) // self.settings.tokens_per_block
        return self._index.match(replica, event_hashes(request.block_hashes)[:usable]).resumable

    def note_prefilled_elsewhere(self, replica: int, request_id: int) -> None:
        self._loads[replica].end_prefill(request_id)

    def note_restart(self, replica: int) -> None:
        self._index.clear(replica)
        self._loads[replica].used_pages = 0

    def _reusable_tokens(self, request: Request) -> int:
        """The last token has to run, for its logits."""
        size = self.settings.tokens_per_block
        return min((len(request.prompt) - 1) // size, len(request.block_hashes) // DIGEST_BYTES) * size

    def _look_up(self, request: Request, blocks: list[int], previous: Turn | None) -> _Lookup:
        """A scheduler has a request wait for a prefill that shares its prefix, so that counts as cached."""
        size = self.settings.tokens_per_block
        usable = self._reusable_tokens(request) // size
        lookup = _Lookup(request.prompt, [], [], previous.replica if previous else None)
        for load, match in zip(self._loads, self._index.matches(blocks[:usable]), strict=True):
            shared = match.resumable // size
            for _, other in islice(reversed(load.prefills.values()), MAX_COMPARED_PREFILLS):
                shared = _shared_blocks(request.block_hashes, other, shared, usable)
            lookup.resumable.append(shared * size)
            lookup.paged.append(max(match.paged, shared * size))
        return lookup

    def _cheapest(self, request: Request, lookup: _Lookup, candidates: Sequence[int]) -> int:
        def rank(replica: int) -> tuple[float, int]:
            return self._cost(request, lookup, replica), self._loads[replica].last_chosen

        return min(candidates, key=rank)

    def _cost(self, request: Request, lookup: _Lookup, replica: int) -> float:
        tokens, load = len(request.prompt), self._loads[replica]
        resumable, paged = (0, 0) if request.score_prompt else (lookup.resumable[replica], lookup.paged[replica])
        prefill = tokens - resumable - SHARED_PAGES_WEIGHT * (paged - resumable)
        # Leaving costs as much as two more neighbours, so that conversations do not trade places.
        neighbours = self._conversations.residents[replica].count - 2 * (replica == lookup.home)
        crowding = neighbours * min(CONVERSATION_TOKENS, tokens / 4)
        return prefill + self._wait(load, tokens - resumable) + crowding + self._eviction(replica, tokens - paged)

    def _wait(self, load: _Load, uncached: int) -> float:
        """Counts what the request would wait, and what it would make the others wait."""
        settings = self.settings
        # Of two prompts the shorter is prefilled first, and the other waits for it.
        behind_prefills = min(load.prefill_tokens, uncached * len(load.prefills))
        wanted_tokens = load.used_pages * settings.tokens_per_block + load.prefill_tokens + uncached
        batches = max((len(load.contexts) + 1) / settings.max_batch_size, wanted_tokens / self._capacity)
        for_room = max(batches - 1, 0) * ANSWER_STEPS * settings.max_num_tokens
        return behind_prefills + for_room + CONTEXT_WEIGHT * load.context_tokens

    def _eviction(self, replica: int, new_tokens: int) -> float:
        """Counts the tokens that it would push off the device, by the chance that they are wanted again."""
        cached = self._index.device_tokens(replica) + self._loads[replica].prefill_tokens
        evicted = min(max(cached + new_tokens - self._capacity, 0), new_tokens)
        active_share = self._conversations.residents[replica].tokens / self._capacity
        return evicted * min(max(active_share, IDLE_PAGES_WEIGHT), 1)


def routing_policy_for(settings: EngineSettings, num_pages: int, num_instances: int = 1) -> RoutingPolicy | None:
    """Returns None if the deployment has one replica, and so nothing to decide."""
    has_choice = num_instances * settings.parallel_config.dp_size > 1 or settings.role != "both"
    return RoutingPolicy(settings, num_pages, num_instances) if has_choice else None


def _shared_blocks(ours: bytes, theirs: bytes, least: int, most: int) -> int:
    """Returns how many first blocks two prompts share, given their hashes, within the bounds."""

    def differs(block: int) -> bool:
        digest = slice(block * DIGEST_BYTES, (block + 1) * DIGEST_BYTES)
        return ours[digest] != theirs[digest]

    return least if least >= most or differs(least) else bisect_left(range(most), True, least, key=differs)
