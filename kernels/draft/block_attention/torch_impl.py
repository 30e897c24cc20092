"""The torch version of the block's attention works in FP32."""

import torch
from torch import Tensor


def block_attention(
    query: Tensor, block: Tensor, cached: Tensor, cached_lse: Tensor, scale: float, causal: bool = False
) -> Tensor:
    block = block.float()
    own_scores = (query.float() @ block.mT).mul_(scale)
    if causal:
        tokens = torch.arange(block.shape[1], device=block.device)
        is_later = tokens > tokens[:, None]
        torch.unflatten(own_scores, 1, (len(tokens), -1)).masked_fill_(is_later[:, None], -torch.inf)
    scores = torch.cat([cached_lse.permute(1, 2, 0), own_scores], dim=2)
    of_cached, of_block = scores.softmax(dim=2).split([len(cached_lse), block.shape[1]], dim=2)
    values = block[..., : cached.shape[2]]
    return torch.baddbmm(cached * of_cached.sum(dim=2, keepdim=True), of_block, values).to(cached.dtype)
