"""The timed steps take a dummy rank through each size class, with contexts as long as a served request's."""

from collections.abc import Iterator
from dataclasses import replace

from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.startup.dummy_rank import DummyRank, fake_parallel_state, few_layers, own_token_ids
from kimi_launch.workers.step import NewRequestData, PageTableUpdate, Prefill, SchedulerOutput, Verify

CONTEXT = 8192  # tokens of each decoding sequence
MOST_CACHED = 1 << 21  # tokens of a whole batch, which bounds the dummy rank's memory


class TimedSteps:
    """This is a dummy rank with its `plans`: prefills, decodes and verifications of doubling sizes."""

    def __init__(self, ctx: ModelContext) -> None:
        self._settings = settings = few_layers(ctx.settings)
        state = fake_parallel_state(settings.parallel_config, ctx.parallel_state.rank, ctx.parallel_state.device)
        self._ctx = ModelContext(settings, state, ctx.kernels)
        self._run_length = min(1 + settings.max_draft_len, settings.max_seq_len - 1)
        self.plans = [*self._decodes(), *self._verifications(), *self._prefills()]
        pages = max(sum(self._pages_by_slot(plan).values()) for plan in self.plans)
        self._dummy_rank = DummyRank.build(self._ctx, PoolSizes(pages))

    def run(self, plan: SchedulerOutput) -> None:
        replicas, tables, first = self._settings.parallel_config.dp_size, [], 1
        for slot, pages in self._pages_by_slot(plan).items():
            tables.append(PageTableUpdate(slot, 0, self._dummy_rank.own_pages(first, pages)))
            first += pages
        admitted = replace(
            plan,
            new_requests=[NewRequestData(table.slot, SamplingParams(), [], []) for table in tables],
            page_table_updates=tables,
            num_tokens_across_dp=(plan.tokens,) * replicas if replicas > 1 else (),
        )
        self._dummy_rank.runner.execute_model(admitted)

    def _decodes(self) -> Iterator[SchedulerOutput]:
        for size in _doubling(min(self._settings.max_batch_size, self._settings.max_num_tokens)):
            yield SchedulerOutput(
                decode_slots=list(range(1, size + 1)),
                decode_positions=[self._prefix_len(size)] * size,
                decode_token_ids=self._token_ids(size),
            )

    def _verifications(self) -> Iterator[SchedulerOutput]:
        length = self._run_length
        most = min(self._settings.max_batch_size, self._settings.max_num_tokens // length)
        for size in _doubling(most) if length > 1 and most else ():
            runs = [Verify(slot, self._prefix_len(size), self._token_ids(length, slot)) for slot in range(1, size + 1)]
            yield SchedulerOutput(verifies=runs)

    def _prefills(self) -> Iterator[SchedulerOutput]:
        """Yields a prompt's first chunk and a later one. They are eager, as only then may a kernel plan on the host."""
        longest = self._settings.max_seq_len
        for tokens in _doubling(min(self._settings.max_num_tokens, longest)):
            for prefix_len in sorted({0, min(MLA_PREFILL_ROWS, longest - tokens)}):
                prefill = Prefill(1, prefix_len, self._token_ids(tokens), True, [])
                yield SchedulerOutput(prefills=[prefill], eager=True)

    def _prefix_len(self, sequences: int) -> int:
        """Under DCP a rank holds only its share of a context, and the dummy rank holds all of this one."""
        share = CONTEXT // self._settings.parallel_config.dcp_size
        return min(share, MOST_CACHED // sequences, self._settings.max_seq_len - self._run_length)

    def _token_ids(self, length: int, seed: int = 0) -> list[int]:
        return own_token_ids(self._ctx, length, seed)

    def _pages_by_slot(self, plan: SchedulerOutput) -> dict[int, int]:
        spans: list[Prefill | Verify] = [*plan.prefills, *plan.verifies]
        ends = {span.slot: span.prefix_len + len(span.token_ids) for span in spans}
        ends |= {slot: position + 1 for slot, position in zip(plan.decode_slots, plan.decode_positions, strict=True)}
        return {slot: self._settings.pages_for(end) for slot, end in ends.items()}


def _doubling(largest: int) -> list[int]:
    return sorted({largest, *(2**power for power in range(largest.bit_length()))})
