"""A batch reduces a plan to the few numbers on which its work depends, so that like steps are priced once."""

from typing import NamedTuple

from kimi_launch.orchestrator.simulator.cost.operators import Span
from kimi_launch.workers.batching import bucket_for, decode_rows, may_have_placeholders, num_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import SchedulerOutput


class Batch(NamedTuple):
    """A batch has the sizes of one rank's step, apart from the lengths of its contexts."""

    rows: int  # with padding
    decodes: int  # the rows of MLA decode, with drafts and padding
    padding: int  # among those
    kda_decodes: int  # the rows of KDA's decode and verification; in a prefill graph, as many as it has room for
    verified: int  # those of them that it takes as runs
    runs: int
    plain_runs: int  # those of them that are plain decodes, which a verifying graph takes as runs
    run_tokens: int
    longest_run: int
    sampled: int  # the rows of the LM head, which in a decode or verification graph are all
    last_rows: bool  # they are gathered from among the prefills' rows
    lone_tokens: bool  # some requests get a token that is not a run's
    in_graph: bool
    in_pieces: bool  # it runs in a prefill graph
    ahead: bool  # its placeholders are filled in
    offsets: bool  # the device corrects its runs' positions
    snapshots: bool  # a run may end a page


def batch_of(settings: EngineSettings, plan: SchedulerOutput, replica: int) -> Batch:
    decodes, tokens = plan.decodes, plan.tokens
    bucket = bucket_for(settings, plan) if tokens or plan.num_tokens_across_dp else None  # or it only copies
    rows, in_pieces = num_rows(plan, bucket, replica), bucket is not None and bucket.prefilling
    padding = 0 if in_pieces else rows - tokens
    kda_decodes = decode_rows(settings, bucket) if bucket else decodes + padding
    as_runs = bucket is not None and bucket.verifying
    plain_runs = len(plan.decode_slots) if as_runs else 0
    run_tokens = decodes - len(plan.decode_slots) + plain_runs
    sampled = decodes + sum([prefill.samples for prefill in plan.prefills])
    return Batch(
        rows=rows,
        decodes=decodes + padding,
        padding=padding,
        kda_decodes=kda_decodes,
        verified=kda_decodes if as_runs else run_tokens,
        runs=len(plan.verifies) + plain_runs,
        plain_runs=plain_runs,
        run_tokens=run_tokens,
        longest_run=max([len(run.token_ids) for run in plan.verifies], default=min(plain_runs, 1)),
        sampled=(rows if bucket and not in_pieces else sampled) if settings.stage.is_last else 0,
        last_rows=bool(plan.prefills) and sampled > 0 and settings.stage.is_last,
        lone_tokens=sampled > run_tokens,
        in_graph=bucket is not None,
        in_pieces=in_pieces,
        ahead=may_have_placeholders(settings, plan),
        offsets=any(run.slack for run in plan.verifies),
        snapshots=any(run.snapshot_slot for run in plan.verifies),
    )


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
