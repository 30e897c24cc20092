"""This is the torch version of MLA's inner norms and cache write."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.rotary import rotate
from kimi_launch.kernels.dense.rms_norm.torch_impl import row_norm
from kimi_launch.kernels.mla.cache_rows import store_rows
from kimi_launch.kernels.mla.store import InnerNorms


def mla_store(
    query: Tensor,
    rows: Tensor,
    norms: InnerNorms,
    pages: Tensor,
    slot_mapping: Tensor,
    row_scale: Tensor | None = None,
    rotations: Tensor | None = None,
) -> Tensor:
    latent, shared_key = rows.tensor_split(norms.latent.shape, dim=1)
    if rotations is not None:
        shared_key = rotate(shared_key, rotations)
    store_rows(
        pages, slot_mapping, torch.cat([row_norm(latent, norms.latent, norms.eps), shared_key], dim=1), row_scale
    )
    return query if norms.query is None else row_norm(query, norms.query, norms.eps)
