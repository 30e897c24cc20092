"""The torch version of KDA replay decays each key to the last accepted token, and writes all at once."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import Records


def kda_replay(window: Tensor, state: Tensor, records: Records, orders: Tensor) -> None:
    tokens, sources, targets = orders.long()
    places = torch.arange(max(records.qkv.shape[2], window.shape[2]), device=orders.device)

    inputs = torch.cat([window.index_select(1, sources), records.qkv.index_select(1, sources)], dim=2)
    last = (tokens[:, None] + places[: window.shape[2]])[None, :, :, None]
    window.index_copy_(1, targets, inputs.gather(2, last.expand(len(window), -1, -1, window.shape[3])))

    rejected = (places[: records.qkv.shape[2]] >= tokens[:, None])[:, :, None, None, None]
    steps = records.steps.index_select(1, sources).masked_fill_(rejected, 0.0)
    key, log_decay, written = steps.permute(3, 0, 1, 4, 2, 5)  # each [layers, orders, heads, run, dim]
    since_start = log_decay.cumsum(dim=3, dtype=torch.float64)
    whole = since_start[:, :, :, -1:]
    remembered = state.index_select(1, sources).mul_(whole.float().exp_().mT)
    state.index_copy_(1, targets, remembered.add_((whole - since_start).float().exp_().mul_(key).mT @ written))
