"""A batch reduces a plan to the few numbers on which its work depends, so that like steps are priced once."""

from collections.abc import Iterable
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


class DecodeContext(NamedTuple):
    """These are sums over a batch's decoded and verified tokens, and over the owners of their pages."""

    rows: int  # the cached rows that each sees, its own included
    shared: int = 0  # those of them that a run's last token sees too
    chosen: int = 0  # those of them that an indexer chooses
    table_positions: int = 1  # for which an indexer's block table has room


def decode_context(settings: EngineSettings, plan: SchedulerOutput, batch: Batch) -> DecodeContext:
    """A row of padding attends to one row of the reserved page, which the first owner has."""
    padding, shared = batch.padding * settings.parallel_config.dcp_size, 0
    rows = padding + sum(plan.decode_positions) + len(plan.decode_positions)
    for run in plan.verifies:
        tokens = len(run.token_ids)
        rows += tokens * run.prefix_len + tokens * (tokens + 1) // 2
        shared += (tokens - 1) * run.prefix_len + (tokens - 1) * tokens // 2
    if (dsa := settings.model.dsa) is None:
        return DecodeContext(rows, shared)
    spans = [Span(1, at) for at in plan.decode_positions] + [
        Span(len(each.token_ids), each.prefix_len) for each in plan.verifies
    ]
    longest = settings.max_seq_len if batch.in_graph and not batch.in_pieces else max(map(sum, spans), default=1)
    table_positions = settings.pages_for(longest) * settings.tokens_per_block
    return DecodeContext(rows, shared, padding + chosen_rows(spans, dsa.index_topk), table_positions)


def chosen_rows(spans: Iterable[tuple[int, int]], top_k: int) -> int:
    """Adds up the rows that an indexer chooses for so many tokens after each prefix."""

    def up_to(length: int) -> int:
        dense = min(length, top_k)
        return dense * (dense + 1) // 2 + (length - dense) * top_k

    return sum([up_to(prefix_len + tokens) - up_to(prefix_len) for tokens, prefix_len in spans])


def spans_of(plan: SchedulerOutput) -> tuple[Span, ...]:
    return tuple(Span(len(prefill.token_ids), prefill.prefix_len) for prefill in plan.prefills)
