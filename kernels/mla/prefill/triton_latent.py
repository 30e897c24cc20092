"""A few tokens after a long context attend in the latent space, as a run of drafts does, and expand nothing."""

from functools import lru_cache

import numpy as np
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata, run_table
from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.upload import upload_together
from kimi_launch.kernels.mla.absorb_bmm.triton_impl import head_product
from kimi_launch.kernels.mla.decode.triton_impl import attend_in_parts, decode_config
from kimi_launch.kernels.registry.mla_prefill_plan import MAX_LATENT_TOKENS


def attend_in_latent_space(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    """This is `mla_prefill` for a single span of at most `MAX_LATENT_TOKENS`."""
    latent = kv_up.shape[2]
    nope = query.shape[2] - (pages.shape[2] - latent)
    run, seq_lens = span_as_run(spans)
    query = head_product(query, kv_up[:, :nope])
    config = decode_config(query, pages, MAX_LATENT_TOKENS)  # one for every length, which the warm-up has met
    table = page_table.expand(len(query), -1)
    attended, _ = attend_in_parts(query, pages, table, seq_lens, latent, scale, row_scale, run, config)
    return head_product(attended, kv_up[:, nope:].mT)


@lru_cache(maxsize=256)
def span_as_run(span: PrefillMetadata) -> tuple[VerifyMetadata, Tensor]:
    """Returns the only span as a run, and how many rows each of its tokens sees."""
    (tokens,), (prefix_len,) = span.lengths, span.prefix_lens
    seq_lens = np.arange(prefix_len + 1, prefix_len + tokens + 1, dtype=np.int32)
    table, on_device = upload_together([run_table([0], [tokens]), seq_lens], span.device)
    return VerifyMetadata(table, tokens, tokens, even=True), on_device
