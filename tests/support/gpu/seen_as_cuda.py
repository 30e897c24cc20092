"""Some of FlashInfer's argument checks refuse a CPU's tensors before they look at anything else."""

from functools import wraps
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from tests.support.gpu.flashinfer import B200


class _SeenAsCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return torch.device("cuda", 0)
        if function == torch.Tensor.is_cuda.__get__:
            return True
        assert function not in (torch.Tensor.cpu, torch.Tensor.item, torch.Tensor.tolist), "the host would wait here"
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "device"})


def seeing_cuda(function):
    """Within `function` every tensor says that it is on a B200, and none may be read back."""

    @wraps(function)
    def pretending(*args, **kwargs):
        answers = {
            "is_current_stream_capturing": lambda: False,
            "current_stream": lambda _: SimpleNamespace(cuda_stream=0),
            "get_device_properties": lambda _: B200,
        }
        with patch.multiple(torch.cuda, **answers), _SeenAsCuda():
            return function(*args, **kwargs)

    return pretending
