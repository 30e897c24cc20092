"""Inputs for the kernel tests, and the one comparison that they all use."""

import torch

from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# Of the largest expected value. BF16 keeps 8 bits, and an operator rounds several times.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2}


def assert_matches(actual, expected, dtype):
    assert actual.shape == expected.shape
    limit = TOLERANCE[dtype] * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=limit)


def assert_unchanged(actual, before):
    torch.testing.assert_close(actual, before, rtol=0, atol=0, equal_nan=True)


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def stale(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def strided(tensor):
    """The same values as columns of a wider matrix, whose other columns are NaN."""
    flat = tensor.flatten(1)
    wider = stale(len(flat), flat.shape[1] + 11, dtype=tensor.dtype)
    wider[:, 3:-8] = flat
    return wider[:, 3:-8].unflatten(1, tensor.shape[1:])


def kda_inputs(tokens, heads, dim, dtype):
    widths = (3 * heads * dim, heads * dim, heads, heads * dim)
    return KdaInputs(*(strided(randn(tokens, width, dtype=dtype)) for width in widths))


def kda_weights(heads, dim, lower_bound, taps=4):
    return KdaWeights(
        conv=randn(3 * heads * dim, taps, scale=0.5),
        a_log=randn(heads, scale=0.3),
        dt_bias=randn(heads * dim, scale=2.0) - 4,  # some channels remember across chunks, others do not
        norm=1 + randn(dim, scale=0.2),
        eps=1e-5,
        gate_lower_bound=lower_bound,
    )


def paged(sequences, tokens_per_block):
    """Scatter each sequence's rows over a pool that is otherwise NaN. Returns the pool and its table."""
    counts = [-(-len(rows) // tokens_per_block) for rows in sequences]
    pages = stale(sum(counts) + 1, tokens_per_block, sequences[0].shape[1], dtype=sequences[0].dtype)
    table = torch.zeros(len(sequences), max(counts) + 2, dtype=torch.int32, device=DEVICE)
    owned = (torch.randperm(sum(counts)) + 1).split(counts)
    for entries, rows, own in zip(table, sequences, owned, strict=True):
        entries[: len(own)] = own
        position = torch.arange(len(rows))
        pages[own[position // tokens_per_block], position % tokens_per_block] = rows
    return pages, table
