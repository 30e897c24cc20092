"""A call of MLA prefill may take its spans in groups, each in the way that suits it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.mla.prefill import MlaPrefill


def sizes_of(spans: PrefillMetadata) -> list[tuple[int, int]]:
    return list(zip(spans.lengths, spans.prefix_lens, strict=True))


def attend_by_group(
    groups: Iterable[tuple[slice, MlaPrefill]],
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None,
) -> Tensor:
    """Gives each range of the spans to its function, and joins the results. The ranges cover the spans in order."""
    outputs = []
    for which, attend in groups:
        group = PrefillMetadata(spans.lengths[which], spans.prefix_lens[which], spans.device)
        queries = query.narrow(0, spans.starts[which.start], sum(group.lengths))
        outputs.append(attend(queries, kv_up, pages, page_table[which], group, scale, row_scale))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
