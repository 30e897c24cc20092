"""A rank's view of page tables whose owners come in any order."""

import random
from types import SimpleNamespace

import pytest
import torch

from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.runner.batch_builder import BatchBuilder
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import page_table_bytes, slot_state_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import PageTableUpdate, Prefill, SchedulerOutput
from tests.support.gpu.meta import META, MemoryTrace
from tests.support.workers.engines import settings_for

PAGE, WIDTH, SLOTS = 3, 10, (1, 2, 3)
CPU = torch.device("cpu")
NO_POOLS = SimpleNamespace(arrays={}, records={})


def small_settings(owners):
    layout = ParallelConfig(4, 4, dcp_size=owners)
    return settings_for(
        parallel_config=layout, tokens_per_block=PAGE, max_seq_len=PAGE * WIDTH, max_batch_size=len(SLOTS)
    )


def builders(owners):
    settings = small_settings(owners)
    meshes = [
        ParallelState(settings.parallel_config, rank, CPU, dcp_group=SimpleNamespace(rank=rank))
        for rank in range(owners)
    ]
    return [BatchBuilder(settings, NO_POOLS, parallel_state) for parallel_state in meshes]


def rows_of(table, length):
    return [table[position // PAGE] * PAGE + position % PAGE for position in range(length)]


def own_rows(table, length, owner, owners):
    places = (divmod(row, PAGE) for row in rows_of(table, length))
    return [page // owners * PAGE + offset for page, offset in places if page % owners == owner]


def random_grants(rng, tables, owners):
    """Tails are replaced from any entry, at times twice in one plan, by pages of only some of the owners."""
    for slot in rng.choices(SLOTS, k=3):
        first, among = rng.randint(0, len(tables[slot])), rng.choices(range(owners), k=owners)
        pages = [
            rng.randint(1, 500) * owners + rng.choice(among) for _ in range(rng.randint(first == 0, WIDTH - first))
        ]
        tables[slot][first:] = pages
        yield PageTableUpdate(slot, first, pages)


@pytest.mark.parametrize("owners", [1, 2, 4])
def test_each_decode_row_sees_its_ranks_rows_up_to_its_own(owners):
    rng, ranks, tables = random.Random(owners), builders(owners), {slot: [] for slot in SLOTS}
    for _ in range(60):
        grants = list(random_grants(rng, tables, owners))
        slots = rng.choices([slot for slot in SLOTS if tables[slot]], k=4)
        positions = [rng.randrange(len(tables[slot]) * PAGE) for slot in slots]
        plan = SchedulerOutput(
            page_table_updates=grants, decode_slots=slots, decode_positions=positions, decode_token_ids=[0] * 4
        )
        for owner, builder in enumerate(ranks):
            access = builder.build(plan).mla
            for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
                seen = rows_of(access.decode_table[row].tolist(), access.decode_seq_lens[row])
                assert seen == own_rows(tables[slot], position + 1, owner, owners)
                if tables[slot][position // PAGE] % owners == owner:
                    assert access.slot_mapping[row] == seen[-1]
                else:
                    assert access.slot_mapping[row] // PAGE == RESERVED


@pytest.mark.parametrize("owners", [2, 4])
def test_prefills_gather_their_pages_a_bounded_number_at_a_time(owners):
    rng, ranks, tables = random.Random(owners), builders(owners), {slot: [] for slot in SLOTS}
    for _ in range(60):
        grants = list(random_grants(rng, tables, owners))
        ends = {slot: rng.randint(1, len(table) * PAGE) for slot, table in tables.items() if table}
        prefix_lens = {slot: rng.randrange(end) for slot, end in ends.items()}
        prefills = [
            Prefill(slot, prefix_len, [slot] * (ends[slot] - prefix_len), False, [])
            for slot, prefix_len in prefix_lens.items()
        ]
        batches = [builder.build(SchedulerOutput([], grants, [RESERVED], [0], [0], prefills)) for builder in ranks]
        left = iter(prefills)
        for reads in zip(*(batch.mla.prefills for batch in batches), strict=True):
            pool = [page * owners + owner for owner, read in enumerate(reads) for page in read.shares.own.tolist()]
            assert len(pool) <= WIDTH
            spans = [next(left) for _ in reads[0].spans.lengths]
            for read in reads:
                assert read.shares.counts == [len(other.shares.own) for other in reads]
                assert read.spans.prefix_lens == tuple(span.prefix_len for span in spans)
                assert batches[0].token_ids[read.rows].tolist() == [t for span in spans for t in span.token_ids]
                for table, span in zip(read.table.tolist(), spans, strict=True):
                    end = ends[span.slot]
                    assert rows_of([pool[place] for place in table], end) == rows_of(tables[span.slot], end)
        assert not list(left)


def test_a_shared_prefix_is_gathered_once():
    grants = [PageTableUpdate(1, 0, [4, 7, 9]), PageTableUpdate(2, 0, [4, 7, 11])]
    prefills = [Prefill(slot, 2 * PAGE, [0], False, []) for slot in (1, 2)]
    (read,) = builders(2)[1].build(SchedulerOutput(page_table_updates=grants, prefills=prefills)).mla.prefills
    assert (read.shares.counts, read.shares.own.tolist()) == ([1, 3], [3, 4, 5])


@pytest.mark.parametrize("owners", [1, 4])
def test_the_tables_take_the_predicted_device_memory(owners):
    settings = small_settings(owners)
    with MemoryTrace() as trace:
        BatchBuilder(settings, NO_POOLS, ParallelState(settings.parallel_config, 0, META))
    assert trace.peak == page_table_bytes(settings) + slot_state_bytes(settings)
