from kimi_launch.kernels.moe.fused_moe import torch_impl
from tests.kernels import reference
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for


def logprobs(**changes):
    (output,) = complete(loaded_rank(settings_for(**changes)).engine(), [greedy(0, [5, 9, 17], max_tokens=1)])
    return output.logprobs[0].chosen


def test_the_key_changes_the_answer_by_its_rounding_and_nothing_else(monkeypatch):
    plain, rounded = logprobs(), logprobs(fp8_activations=True)
    assert abs(rounded - plain) > 1e-4
    monkeypatch.setattr(torch_impl, "round_to_mxfp8", lambda x: reference.mxfp8(x).float())
    assert logprobs(fp8_activations=True) == rounded
    monkeypatch.setattr(torch_impl, "round_to_mxfp8", lambda x: x)
    assert logprobs(fp8_activations=True) == plain
