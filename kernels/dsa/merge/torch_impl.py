"""This is the torch version of the merge of the indexer's candidates."""

import torch
from torch import Tensor

from kimi_launch.kernels.dsa.types import NO_CANDIDATE, Selection


def indexer_merge(packed: Tensor, owner: int, rows: Tensor) -> Selection:
    least = packed.transpose(0, 1).flatten(1).topk(packed.shape[2]).values[:, -1:]
    is_kept = (packed[owner] >= least) & (packed[owner] != NO_CANDIDATE)
    order = is_kept.byte().argsort(dim=1, descending=True, stable=True)
    return Selection(rows.where(is_kept, 0).gather(1, order), is_kept.sum(dim=1, dtype=torch.int32))
