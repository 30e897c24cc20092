"""These are the steps that a calibration times. They span the recipe's batches, chunks and contexts."""

import random
from collections.abc import Sequence

from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Prefill, SchedulerOutput, Verify

BATCHES = (1, 2, 4, 8, 16, 32)
CHUNKS = (8, 64, 256, 1024)
SHORT_CONTEXT, LONG_CONTEXT = 64, 4096
COLLECTIVE_BYTES = tuple(4**power for power in range(5, 12))


def sequences(settings: EngineSettings) -> int:
    return min(BATCHES[-1], settings.max_batch_size, settings.max_num_tokens)


def longest_context(settings: EngineSettings) -> int:
    return min(LONG_CONTEXT, settings.max_seq_len)


def timed_plans(settings: EngineSettings, replica: int, seed: int = 0) -> list[SchedulerOutput]:
    """Returns one replica's plans. All replicas' have the same sizes, and tokens of their own."""
    rng, long, most = random.Random(f"{replica} {seed}"), longest_context(settings), sequences(settings)

    def ids(count: int) -> list[int]:
        return rng.choices(range(settings.model.vocab_size), k=count)

    def plan(decodes: int = 0, context: int = long, prefills: Sequence[tuple[int, int]] = ()) -> SchedulerOutput:
        return SchedulerOutput(
            decode_slots=list(range(1, decodes + 1)),
            decode_positions=[context - 1] * decodes,
            decode_token_ids=ids(decodes),
            prefills=[Prefill(decodes + 1, prefix_len, ids(tokens), True, []) for tokens, prefix_len in prefills],
        )

    batches = sorted({min(batch, most) for batch in BATCHES})
    chunks = sorted({min(tokens, settings.max_num_tokens, long) for tokens in CHUNKS})
    plans = [plan(batch, min(SHORT_CONTEXT, long)) for batch in batches] + [plan(batch) for batch in batches[::2]]
    plans += [plan(prefills=[(tokens, 0)]) for tokens in chunks]
    plans += [plan(prefills=[(tokens, long - tokens)]) for tokens in chunks[:-1]]
    if tokens := min(CHUNKS[1], settings.max_num_tokens - most // 2, long // 2):
        plans.append(plan(most // 2, long // 2, [(tokens, long // 2)]))
    for run in sorted({2, min(1 + settings.max_draft_len, long)}) if settings.max_draft_len else ():
        for batch in (batch for batch in batches[:4:3] if batch * run <= settings.max_num_tokens):
            plans.append(SchedulerOutput(verifies=[Verify(1 + i, (long - run) // 2, ids(run)) for i in range(batch)]))
    if (replicas := settings.parallel_config.dp_size) > 1:
        for each in plans:
            each.num_tokens_across_dp = (each.tokens,) * replicas
    return plans


def drafted_contexts(settings: EngineSettings) -> list[list[int]]:
    """Returns the contexts of each timed run of the draft model."""
    batches = sorted({1, sequences(settings)}) if settings.drafter else []
    return [[longest_context(settings) // 2] * batch for batch in batches]
