"""What a CUDA graph adds to a verifying batch: empty runs, and rows that belong to no run."""

import pytest
import torch

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.kda.types import KdaInputs
from tests.kernels.kda.test_kda_verify import Step
from tests.kernels.tensors import assert_unchanged, ints


def _filled_with_nan(like, shape, **options):
    return like.new_zeros(shape, **options).fill_(torch.nan if like.is_floating_point() else 0)


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["triton", "triton-gpu-tiles"], indirect=True)
def test_empty_runs_do_nothing_and_spare_rows_are_zero(kernels, monkeypatch):
    step = Step((2, 1), torch.float32)
    layer = step.weights[0], step.window[0], step.state[0]
    records = Records(*(each[0] for each in step.records))
    expected = kernels.kda_verify(step.inputs[0], *layer, step.runs, Records(*(each.clone() for each in records)))

    inputs = KdaInputs(*(torch.cat([x, x.new_full((7, x.shape[1]), torch.nan)]) for x in step.inputs[0]))
    runs = VerifyMetadata(ints([[*step.slots, 2**30], [0, 2, 3], [2, 1, 0]]), 10, 2)  # a slot that would fault
    monkeypatch.setattr(torch.Tensor, "new_empty", _filled_with_nan)
    out = kernels.kda_verify(inputs, *layer, runs, records)

    assert_unchanged(out[:3], expected)
    assert_unchanged(out[3:], torch.zeros_like(out[3:]))
    assert all(each[[0, -1]].isnan().all() for each in records)
