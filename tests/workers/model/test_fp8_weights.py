import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.workers.model import loader
from kimi_launch.workers.model.loader.random_weights import fill_randomly, write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights import tensors
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from tests.support.configs import odd_k3, odd_linear
from tests.support.gpu.meta import MemoryTrace
from tests.support.reference import Reference
from tests.support.reference_weights import ROUNDED, dequantised
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for
from tests.support.workers.ranks import running_ranks

CPU = torch.device("cpu")
PROMPTS = [[(7 * i * i + 3) % 300 for i in range(length)] for length in (1, 21)]
O_PROJ = "language_model.model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(autouse=True)
def _several_slabs_to_a_matrix(monkeypatch):
    monkeypatch.setattr(tensors, "SLAB_VALUES", 2000)


@pytest.fixture
def folder(tmp_path):
    write_random_checkpoint(odd_k3("km"), tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    stored = load_file(folder / "model.safetensors")
    save_file({name: change(name, tensor.clone()) for name, tensor in stored.items()}, folder / "model.safetensors")


def loaded(settings, rank, progress=lambda _: None):
    weights = Weights.allocate(settings, rank, CPU)
    for tensor in weights.tensors.values():
        tensor.view(torch.uint8).fill_(255)  # NaN in every float dtype
    loader.load_checkpoint(weights, settings.checkpoint, len(settings.model.layer_types), progress)
    return weights


def widened(weights, name):
    scales = weights.row_scales(name)
    return weights[name] if scales is None else weights[name].float() * scales[:, None]


def rounded_copy(folder):
    copy = shutil.copytree(folder, folder.with_name("rounded"))
    rewrite(copy, lambda name, tensor: dequantised(tensor) if ROUNDED.search(name) else tensor)
    return copy


def requests():
    return [greedy(index, prompt, 3) for index, prompt in enumerate(PROMPTS)]


def chosen(output):
    return [logprobs.chosen for logprobs in output.logprobs]


@pytest.mark.parametrize("config", [odd_k3("km"), odd_linear()], ids=["k3", "linear"])
def test_the_engine_is_the_naive_model_on_the_rounded_weights(tmp_path, config):
    write_random_checkpoint(config, folder := tmp_path / "model")
    outputs = complete(loaded_rank(settings_for(folder, fp8_weights=True)).engine(), requests())
    reference = Reference(rounded_copy(folder))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        reference.check_greedy(prompt, output.token_ids, chosen(output))
    with pytest.raises(AssertionError):  # so the check can tell rounded weights from whole ones
        Reference(folder).check_greedy(PROMPTS[1], outputs[1].token_ids, chosen(outputs[1]))


@pytest.mark.slow
def test_two_ranks_answer_as_one(folder):
    alone = complete(loaded_rank(settings_for(folder, fp8_weights=True)).engine(), requests())
    with running_ranks(settings_for(folder, parallel_config=ParallelConfig(2, 2), fp8_weights=True)) as ranks:
        for ours, theirs in zip(ranks.complete(requests()), alone, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert chosen(ours) == pytest.approx(chosen(theirs), abs=1e-4)


@pytest.mark.parametrize(
    "layout", [ParallelConfig(3, 3), ParallelConfig(6, 3), ParallelConfig(3, 1, dp_size=3)], ids=str
)
def test_every_layout_holds_its_share_of_one_rounded_model(folder, layout):
    settings, rank, steps = settings_for(folder, parallel_config=layout, fp8_weights=True), layout.world_size - 1, []
    weights, expected = (
        loaded(settings, rank, steps.append),
        loaded(settings_for(rounded_copy(folder), parallel_config=layout), rank),
    )
    dummy = Weights.allocate(settings, rank, CPU)
    fill_randomly(dummy, lambda _: None)
    for held in (weights, dummy):
        torch.testing.assert_close({name: widened(held, name) for name in held.specs}, expected.tensors, rtol=0, atol=0)
    assert sum(steps) == weights.nbytes == rank_weights_bytes(settings.model, layout, "float32", fp8_weights=True)


@pytest.mark.parametrize("value", [0.0, 2.0**-130, -(2.0**127)])
def test_a_row_of_any_finite_size_is_kept(folder, value):
    rewrite(folder, lambda name, t: t.index_fill(0, torch.tensor(40), value) if name == O_PROJ else t)
    row = widened(loaded(settings_for(folder, fp8_weights=True), 0), "layers.0.attention.out_proj")[40]
    torch.testing.assert_close(row, torch.full_like(row, value), rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_stops_the_load_even_in_another_ranks_columns(folder, value):
    place = (torch.tensor(40), torch.tensor(0))
    rewrite(folder, lambda name, t: t.index_put(place, t.new_tensor(value)) if name == O_PROJ else t)
    with pytest.raises(LaunchError, match=f"row 40 of tensor {O_PROJ} holds NaN or infinity"):
        loaded(settings_for(folder, parallel_config=ParallelConfig(2, 2), fp8_weights=True), 1)


class HostTrace(MemoryTrace):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        """The same count for real tensors, through a `meta` twin that lives as long as each."""
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view and not any(result is each for each in args):
            storage = result.untyped_storage()
            storage.twin = super().__torch_dispatch__(
                lambda: torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta"), types
            )
        return result


@pytest.mark.parametrize("generated", [False, True], ids=["read", "generated"])
def test_a_load_borrows_no_more_than_predicted(folder, generated):
    settings = settings_for(folder, parallel_config=ParallelConfig(2, 2), dtype="bfloat16", fp8_weights=True)
    inventory = [weight for weight in Weights.allocate(settings, 1, CPU).specs.values() if weight.fp8_capable]
    weights = Weights.allocate(settings, 1, CPU, inventory)
    with HostTrace() as trace:
        if generated:
            fill_randomly(weights, lambda _: None)
        else:
            loader.load_checkpoint(weights, folder, 2, lambda _: None)
    predicted = max(weight.transit_bytes(settings.parallel_config, True, generated=generated) for weight in inventory)
    assert predicted / 3 < trace.peak <= predicted
