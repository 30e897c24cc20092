"""This is the scheduler's half of the KV connector, by which one replica prefills a request and another decodes it.

The prefill replica runs an *export* as any prefill. It offers each chunk's pages once its ranks have written them, and
the KDA state after the last. The controller relays the offers to the decode replica, whose *import* loads what its own
cache lacks while the prefill goes on.

Nothing that was offered is freed until the controller aborts the export, which it does only once the import has
ended. So a load that is used has read the right bytes. If a load fails, the import ends, and its request is prefilled
where it is.
"""

from dataclasses import dataclass, field
from functools import partial

from kimi_launch.workers.kv_cache.manager import KVCacheManager
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.messages import KVOffer, KVSource, KVTransferParams
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(slots=True)
class _Export:
    state: RequestState
    num_offered_pages: int = 0
    is_offering: bool = False  # An offer waits for the ranks.
    has_offered_all: bool = False


@dataclass(slots=True)
class _Import:
    state: RequestState
    num_tokens: int
    source: KVSource
    remote_pages: list[int] = field(default_factory=list)
    last_offer: KVOffer | None = None
    completed: RequestBlocks | None = None  # These have had their last load started.


class KVConnectorScheduler:
    """This object follows a replica's exports and imports, and plans their transfers."""

    def __init__(self, settings: EngineSettings, cache: KVCacheManager) -> None:
        self._settings, self._cache = settings, cache
        self._exports: dict[int, _Export] = {}  # by request id, as are the imports
        self._imports: dict[int, _Import] = {}
        self._offers: list[KVOffer] = []
        self._ended_imports: dict[int, bool | None] = {}

    @property
    def num_running_imports(self) -> int:
        return sum(each.state.admitted_at is not None for each in self._imports.values())

    def add_request(self, state: RequestState, params: KVTransferParams) -> None:
        if params.source:
            self._imports[state.request.id] = _Import(state, params.num_tokens, params.source)
        else:
            self._exports[state.request.id] = _Export(state)

    def note_offer(self, offer: KVOffer) -> None:
        if wanted := self._imports.get(offer.request_id):
            wanted.remote_pages += offer.pages
            wanted.last_offer = None if offer.slot is None else offer

    def drop(self, request_id: int) -> None:
        self._exports.pop(request_id, None)
        self.drop_import(request_id)

    def drop_import(self, request_id: int) -> None:
        """Makes the request an ordinary one. Whatever it has loaded must be freed."""
        if self._imports.pop(request_id, None):
            self._ended_imports[request_id] = False

    # Admission

    def num_imported(self, state: RequestState) -> int:
        """Returns how many of a waiting request's tokens are to come from elsewhere."""
        return wanted.num_tokens if (wanted := self._imports.get(state.request.id)) else 0

    def still_imports(self, state: RequestState) -> bool:
        """Tells whether a waiting request is an import. It stops being one if this cache has all that it would get."""
        if (wanted := self.num_imported(state)) and self._cache.num_cached_tokens(
            state.token_ids, state.hasher
        ) >= wanted:
            del self._imports[state.request.id]
            self._ended_imports[state.request.id] = None
        return state.request.id in self._imports

    def imports_of_same_prompt(self, state: RequestState) -> list[RequestBlocks]:
        """Returns the running imports that are worth waiting for, as a request's other choices are."""
        hashes = state.request.block_hashes
        others = (each.state for each in self._imports.values() if each.state.admitted_at is not None)
        return [other.blocks for other in others if hashes and other.request.block_hashes == hashes]

    # Once a step

    def plan_transfers(self) -> None:
        """Call this before the step's prefills are planned, since an offer covers only earlier steps."""
        for export in self._exports.values():
            if _is_free_to_transfer(export.state) and not (export.is_offering or export.has_offered_all):
                self._offer(export)
        for wanted in self._imports.values():
            if _is_free_to_transfer(wanted.state):
                self._load(wanted)

    def take_imported(self) -> list[RequestState]:
        """Returns the requests whose last load has succeeded. Those with a failed one must have been dropped."""
        done = [
            each
            for each in self._imports.values()
            if _is_free_to_transfer(each.state) and each.completed is each.state.blocks
        ]
        for each in done:
            state = each.state
            del self._imports[state.request.id]
            self._ended_imports[state.request.id] = True
            self._cache.publish_imported(state.blocks)
            if state.num_cached_tokens is None and each.last_offer:
                state.num_cached_tokens = each.last_offer.cached_tokens
        return [each.state for each in done]

    def take_news(self) -> tuple[list[KVOffer], dict[int, bool | None]]:
        """Returns the offers and the ended imports that the controller has not been told of."""
        news, self._offers, self._ended_imports = (self._offers, self._ended_imports), [], {}
        return news

    def _offer(self, export: _Export) -> None:
        state, blocks = export.state, export.state.blocks
        is_last, num_tokens = not state.num_tokens_left, blocks.num_computed_tokens
        end = self._settings.pages_for(num_tokens) if is_last else num_tokens // self._settings.tokens_per_block
        if end == export.num_offered_pages and not is_last:
            return
        pages = blocks.pages[export.num_offered_pages : end].tolist()
        cached_tokens = num_tokens if state.num_cached_tokens is None else state.num_cached_tokens
        offer = KVOffer(state.request.id, pages, blocks.slot if is_last else None, cached_tokens)
        blocks.offered = export.is_offering = True
        export.num_offered_pages, export.has_offered_all = end, is_last
        self._cache.after_planned_steps(partial(self._send_offer, export, offer))

    def _send_offer(self, export: _Export, offer: KVOffer) -> None:
        export.is_offering = False
        if offer.request_id in self._exports:
            self._offers.append(offer)

    def _load(self, wanted: _Import) -> None:
        blocks, offered = wanted.state.blocks, len(wanted.remote_pages) * self._settings.tokens_per_block
        if wanted.last_offer:
            wanted.completed = blocks
            self._cache.load(blocks, wanted.num_tokens, wanted.source, wanted.remote_pages, wanted.last_offer.slot)
        elif offered > blocks.num_computed_tokens:
            self._cache.load(blocks, offered, wanted.source, wanted.remote_pages, None)


def _is_free_to_transfer(state: RequestState) -> bool:
    return state.admitted_at is not None and not state.blocks.restoring
