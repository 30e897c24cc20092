"""The torch version of the block's attention works in FP32."""

import torch
from torch import Tensor


def block_attention(query: Tensor, block: Tensor, cached: Tensor, cached_lse: Tensor, scale: float) -> Tensor:
    block = block.float()
    scores = torch.cat([cached_lse.permute(1, 2, 0), (query.float() @ block.mT).mul_(scale)], dim=2)
    of_cached, of_block = scores.softmax(dim=2).split([len(cached_lse), block.shape[1]], dim=2)
    values = block[..., : cached.shape[2]]
    return torch.baddbmm(cached * of_cached.sum(dim=2, keepdim=True), of_block, values).to(cached.dtype)
