"""These rules say in which shapes a step runs. The model runner follows them, and the simulator prices them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import SchedulerOutput

NEARLY_DONE = 0.9  # Once the device has run this share of a prefill step's layers, the leader plans the next step.
# With up to so many rows, KDA decode projects the decay itself. Each row reads the matrix again, from L2.
MAX_FUSED_DECAY_ROWS = 15


class Bucket(NamedTuple):
    """A bucket is a shape to which steps with no prefill are padded, so that a CUDA graph can run them."""

    rows: int
    verifying: bool  # every sequence is then a run, even one with no drafts


def bucket_for(settings: EngineSettings, plan: SchedulerOutput) -> Bucket | None:
    """Returns the bucket whose graph runs this plan, or None for an eager step.

    It is the same on all ranks, since NCCL needs them to replay graphs that they captured together.
    """
    if plan.prefills or plan.any_prefills:
        return None
    verifying = plan.any_verifies
    sizes = settings.verify_graph_rows if verifying else settings.cuda_graph_batch_sizes
    rows = padded_size(settings, sizes, max(plan.num_tokens_across_dp, default=plan.tokens))
    return None if rows is None else Bucket(rows, verifying)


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


def gathered_together(settings: EngineSettings, widths: Sequence[int]) -> Iterator[slice]:
    """Cuts a DCP step's prefills, given their pages, into runs with no more pages than the longest sequence has."""
    capacity, first, total = settings.pages_for(settings.max_seq_len), 0, 0
    for index, width in enumerate(widths):
        if total + width > capacity:
            yield slice(first, index)
            first, total = index, 0
        total += width
    yield slice(first, len(widths))
