"""These rules say in which shapes a step runs. The model runner follows them, and the simulator prices them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kimi_launch.workers.spec.graph_sizes import MAX_PREFILL_PADDING, prefill_graph_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import SchedulerOutput

NEARLY_DONE = 0.9  # Once the device has run this share of a prefill step's layers, the leader plans the next step.


class Bucket(NamedTuple):
    """A bucket is a shape to which steps are padded, so that a CUDA graph can run them."""

    rows: int
    verifying: bool  # every sequence that is not prefilling is then a run, even one with no drafts
    prefilling: bool = False  # any of the rows may be prefills'

    @property
    def name(self) -> str:
        kind = "prefill" if self.prefilling else "verification" if self.verifying else "decode"
        return f"{kind} graph of {self.rows} rows"

    def sequences(self, settings: EngineSettings) -> int:
        """Returns how many sequences fill it, if each verifies all its drafts or else has one row."""
        return -(-self.rows // (1 + settings.max_draft_len)) if self.verifying else self.rows


def buckets(settings: EngineSettings) -> list[Bucket]:
    """Returns the target's buckets, from the largest down."""
    every = [Bucket(rows, verifying=False) for rows in settings.cuda_graph_batch_sizes]
    every += [Bucket(rows, verifying=True) for rows in settings.verify_graph_rows]
    every += [Bucket(rows, settings.max_draft_len > 0, prefilling=True) for rows in prefill_graph_rows(settings)]
    return sorted(every, reverse=True)


def bucket_for(settings: EngineSettings, plan: SchedulerOutput) -> Bucket | None:
    """Returns the bucket whose graph runs this plan, or None for an eager step.

    It is the same on all ranks, since NCCL needs them to replay graphs that they captured together.
    """
    if not plan.fits_graph:
        return None
    tokens = plan.num_tokens_across_dp or (plan.tokens,)
    if not (plan.prefills or plan.any_prefills):
        sizes = settings.verify_graph_rows if plan.any_verifies else settings.cuda_graph_batch_sizes
        rows = padded_size(settings, sizes, max(tokens))
        return None if rows is None else Bucket(rows, plan.any_verifies)
    rows = padded_size(settings, prefill_graph_rows(settings), max(tokens))
    if rows is None or rows * len(tokens) - sum(tokens) > MAX_PREFILL_PADDING:
        return None
    return Bucket(rows, settings.max_draft_len > 0, prefilling=True)


def decode_rows(settings: EngineSettings, bucket: Bucket) -> int:
    """Returns how many of a bucket's first rows its graph gives to KDA's decode or verification kernel."""
    most = settings.max_batch_size * (1 + settings.max_draft_len)
    return min(bucket.rows, most) if bucket.prefilling else bucket.rows


def num_rows(plan: SchedulerOutput, bucket: Bucket | None, dp_rank: int) -> int:
    """Returns the rows of a replica's batch, with its padding."""
    if bucket:
        return bucket.rows
    return plan.num_tokens_across_dp[dp_rank] if plan.num_tokens_across_dp else plan.tokens


def may_have_placeholders(settings: EngineSettings, plan: SchedulerOutput) -> bool:
    """In a pipeline, no stream is planned while its last token is in flight."""
    return plan.ahead and plan.decodes > 0 and settings.parallel_config.pp_size == 1


def padded_size(settings: EngineSettings, sizes: Sequence[int], size: int) -> int | None:
    """Returns the first of the ascending `sizes` that takes `size`, or None if there is no such graph."""
    index = bisect_left(sizes, size)
    return sizes[index] if index < len(sizes) and (settings.cuda_graph_enable_padding or sizes[index] == size) else None


def share_of_spans(spans: Sequence[tuple[int, int]], first: int, end: int) -> dict[int, tuple[int, int]]:
    """Returns, by index, the parts of these (tokens, prefix length) spans that lie from one row to another."""
    parts, start = {}, 0
    for index, (tokens, prefix_len) in enumerate(spans):
        if (skipped := max(first - start, 0)) < (kept := min(end - start, tokens)):
            parts[index] = kept - skipped, prefix_len + skipped
        start += tokens
    return parts


def gathered_together(settings: EngineSettings, widths: Sequence[int]) -> Iterator[slice]:
    """Cuts a DCP step's prefills, given their pages, into runs with no more pages than the longest sequence has."""
    capacity, first, total = settings.pages_for(settings.max_seq_len), 0, 0
    for index, width in enumerate(widths):
        if total + width > capacity:
            yield slice(first, index)
            first, total = index, 0
        total += width
    yield slice(first, len(widths))
