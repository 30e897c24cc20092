"""This is the Numba version of MLA's inner norms and cache write. Torch's takes scaled and rotated rows."""

from torch import Tensor

from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.kernels.common.jit.language import Pointer, copy, row
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.dense.rms_norm.numba_impl import normalise, row_norm
from kimi_launch.kernels.mla.store import InnerNorms, torch_impl


def mla_store(
    query: Tensor,
    rows: Tensor,
    norms: InnerNorms,
    pages: Tensor,
    slot_mapping: Tensor,
    row_scale: Tensor | None = None,
    rotations: Tensor | None = None,
) -> Tensor:
    if pages.dtype != rows.dtype or row_scale is not None or rotations is not None:
        return on_host(torch_impl.mla_store, query, rows, norms, pages, slot_mapping, row_scale, rotations)
    (tokens, width), latent = rows.shape, norms.latent.shape[0]
    _mla_store(tokens, rows, norms.latent, pages, slot_mapping, pages.shape[1], latent, width, float(norms.eps))
    return query if norms.query is None else row_norm(query, norms.query, norms.eps)


@Kernel
def _mla_store(
    token: int,
    rows: Pointer,
    norm: Pointer,
    pages: Pointer,
    slot_mapping: Pointer,
    page_size: int,
    latent: int,
    width: int,
    eps: float,
) -> None:
    place = row(slot_mapping, token)[0]
    cached = row(pages, place // page_size) + place % page_size * width
    normalise(row(rows, token), norm, cached, latent, eps)
    copy(row(rows, token) + latent, cached + latent, width - latent)
