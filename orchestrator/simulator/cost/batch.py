"""A batch reduces a plan to the few numbers on which its work depends, so that like steps are priced once."""

from typing import NamedTuple

from kimi_launch.orchestrator.simulator.cost.operators import Span
from kimi_launch.workers.batching import bucket_for, may_have_placeholders, num_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import SchedulerOutput


class Batch(NamedTuple):
    """A batch has the sizes of one rank's step, apart from the lengths of its contexts."""

    rows: int  # with padding
    decodes: int  # the rows that are not prefills', with drafts and padding
    padding: int
    verified: int  # the rows that the KDA layers take as runs
    runs: int
    plain_runs: int  # those of them that are plain decodes, which a verifying graph takes as runs
    longest_run: int
    sampled: int
    in_graph: bool
    ahead: bool  # its placeholders are filled in
    offsets: bool  # the device corrects its runs' positions
    snapshots: bool  # a run may end a page


def batch_of(settings: EngineSettings, plan: SchedulerOutput, replica: int) -> Batch:
    decodes, tokens = plan.decodes, plan.tokens
    bucket = bucket_for(settings, plan) if tokens or plan.num_tokens_across_dp else None  # or it only copies
    rows = num_rows(plan, bucket, replica)
    verified, runs = decodes - len(plan.decode_slots), len(plan.verifies)
    if bucket and bucket.verifying:
        verified, runs = rows, runs + len(plan.decode_slots)
    longest = max([len(run.token_ids) for run in plan.verifies], default=min(runs, 1))
    sampled = decodes + sum([prefill.samples for prefill in plan.prefills]) if settings.stage.is_last else 0
    padding = rows - tokens
    offsets, snapshots = any(run.slack for run in plan.verifies), any(run.snapshot_slot for run in plan.verifies)
    kinds = bucket is not None, may_have_placeholders(settings, plan), offsets, snapshots
    return Batch(rows, decodes + padding, padding, verified, runs, runs - len(plan.verifies), longest, sampled, *kinds)


def decode_context(plan: SchedulerOutput) -> int:
    """Adds up the cached rows that each decoded or verified token attends to, its own included."""
    context = sum(plan.decode_positions) + len(plan.decode_positions)
    for run in plan.verifies:
        tokens = len(run.token_ids)
        context += tokens * run.prefix_len + tokens * (tokens + 1) // 2
    return context


def shared_context(plan: SchedulerOutput) -> int:
    """Adds up the part of that which is of a run's earlier tokens. Its last token attends to those rows too."""
    earlier = ((len(run.token_ids) - 1, run.prefix_len) for run in plan.verifies)
    return sum([tokens * prefix_len + tokens * (tokens + 1) // 2 for tokens, prefix_len in earlier])


def spans_of(plan: SchedulerOutput) -> tuple[Span, ...]:
    return tuple(Span(len(prefill.token_ids), prefill.prefix_len) for prefill in plan.prefills)
