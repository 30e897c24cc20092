"""Plans of given sizes, as a scheduler and its peers would make them."""

from types import SimpleNamespace

from kimi_launch.workers.engine.sync import DPSync
from kimi_launch.workers.step import Load, Prefill, SchedulerOutput, Verify

BUSY = [1, 0, 0, *[0] * len(Load._fields)]  # with no inputs, no wish to stop and no load


def plan_of(decodes=(), runs=(), spans=(), **fields):
    """`decodes` are positions. `runs` and `spans` are (tokens, prefix length). Each takes the next slot."""
    slots = iter(range(1, 1000))
    return SchedulerOutput(
        verifies=[Verify(next(slots), prefix_len, [0] * tokens) for tokens, prefix_len in runs],
        decode_slots=[next(slots) for _ in decodes],
        decode_positions=list(decodes),
        decode_token_ids=[0] * len(decodes),
        prefills=[Prefill(next(slots), prefix_len, [0] * tokens, True, []) for tokens, prefix_len in spans],
        **fields,
    )


def agreed(settings, plans):
    """Lets the real `DPSync` write each replica's plan, as if the ranks had exchanged their sizes."""
    if settings.parallel_config.dp_size > 1:
        sizes = [
            (plan.tokens, len(plan.prefills), len(plan.verifies), len(plan.decode_slots), plan.fits_graph, *BUSY)
            for plan in plans
        ]
        group = SimpleNamespace(gather_numbers=lambda *_: list(zip(*sizes, strict=True)))
        for plan in plans:
            DPSync(lambda _: None, group).sync(
                plan, SimpleNamespace(has_requests=True, is_blocked=False, take_load=tuple, note_loads=lambda *_: None)
            )
    return plans
