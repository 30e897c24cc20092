"""The torch versions of the indexer's operators share its scores and its top-k."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.dsa.types import NO_CANDIDATE, IndexKeys, IndexQueries
from kimi_launch.kernels.mla.cache_rows import gather_rows
from kimi_launch.kernels.sampling import packed_argmax


def index_scores(queries: IndexQueries, keys: IndexKeys, pages: Tensor) -> Tensor:
    """Returns FP32 [sequences, tokens, positions]. `pages` is [sequences, width], and all have as many tokens."""
    sequences, (_, heads, dim) = len(pages), queries.query.shape
    cached = gather_rows(keys.pages, pages.flatten(), torch.float32).view(sequences, -1, dim)
    products = (queries.query.float().reshape(sequences, -1, dim) @ cached.mT).relu_().unflatten(1, (-1, heads))
    scores: Tensor = (queries.weights.float().reshape(sequences, -1, 1, heads) @ products).squeeze(2)
    if keys.scales is not None:
        scores *= gather_rows(keys.scales, pages.flatten(), torch.float32).view(sequences, 1, -1)
    return scores


def best(scores: Tensor, positions: Tensor, lengths: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Returns the columns and the packed scores of the best of each row's first `lengths`, in the columns' order."""
    finite = scores.nan_to_num(torch.finfo(torch.float32).max)
    is_seen = torch.arange(scores.shape[1], device=scores.device) < lengths[:, None]
    packed = packed_argmax(finite, positions).where(is_seen, NO_CANDIDATE)
    packed = F.pad(packed, (0, max(top_k - packed.shape[1], 0)), value=NO_CANDIDATE)
    columns = packed.topk(top_k, sorted=False).indices.sort().values
    return columns.clamp(max=scores.shape[1] - 1), packed.gather(1, columns)


def rows_at(pages: Tensor, columns: Tensor, packed: Tensor, page_size: int) -> Tensor:
    """Returns `Selection.rows` for what `best` has found, given each token's pages."""
    rows = pages.gather(1, columns // page_size) * page_size + columns % page_size
    return rows.where(packed != NO_CANDIDATE, 0).int()
