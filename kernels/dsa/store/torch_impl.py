"""This is the torch version of the norm and the cache write of the indexer's keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.dsa.store import MIN_KEY_MAGNITUDE, KeyNorm
from kimi_launch.kernels.dsa.types import IndexKeys
from kimi_launch.kernels.mla.cache_rows import FP8_MAX, store_rows


def indexer_store(keys: Tensor, norm: KeyNorm, cache: IndexKeys, slot_mapping: Tensor) -> None:
    normed = F.layer_norm(keys.float(), norm.weight.shape, norm.weight.float(), norm.bias.float(), norm.eps)
    scales = None
    if cache.scales is not None:
        least = normed.abs().amax(dim=1, keepdim=True).clamp_(min=MIN_KEY_MAGNITUDE).div_(FP8_MAX)
        # Any bit of the mantissa carries into the exponent.
        scales = least.view(torch.int32).add_(0x7FFFFF).bitwise_and_(0x7F800000).view(torch.float32)
        store_rows(cache.scales, slot_mapping, scales)
    store_rows(cache.pages, slot_mapping, normed, scales)
