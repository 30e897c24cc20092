import random

import pytest
import torch

from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from kimi_launch.workers.spec.model_config import parse_config
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for
from training import mxfp4, train_nano_k3
from training.batch import Batch, Example
from training.data import examples
from training.export import write_model
from training.loop import Training
from training.model import TrainableK3
from training.shape import SHIPPED, nano_config


def new_model():
    return TrainableK3(parse_config(nano_config()), torch.float32, seed=0)


def test_mxfp4_rounds_to_the_nearest_value_and_clips_nothing():
    weight = torch.zeros(2, 32)
    weight[0, :6] = torch.tensor([6.0, -0.2, 0.3, -1.3, 2.6, 4.9]) / 8
    weight[1, :2] = torch.tensor([6.5, 1.2])
    assert (mxfp4.rounded(weight)[0, :6] * 8).tolist() == [6.0, 0.0, 0.5, -1.5, 3.0, 4.0]
    assert mxfp4.rounded(weight)[1, :2].tolist() == [6.0, 1.0]
    packed, scales = mxfp4.pack(weight)
    assert (packed[0, :3].tolist(), scales.tolist()) == ([0x87, 0xB1, 0x65], [[124], [128]])


def test_gradients_pass_straight_through_the_rounding():
    weight, gradient = torch.randn(3, 64, requires_grad=True), torch.randn(3, 64)
    mxfp4.rounded(weight).backward(gradient)
    assert torch.equal(weight.grad, gradient)


@torch.no_grad()
def test_the_engine_agrees_with_the_trainable_model(tmp_path):
    model, generator, rng = new_model(), torch.Generator().manual_seed(1), random.Random(1)
    for parameter in model.parameters.values():  # norms, mixes and biases start at values that would hide a fault
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    write_model(model, tmp_path)
    prompts = [rng.choices(range(model.config.vocab_size), k=length) for length in (70, 33, 5)]
    requests = [greedy(index, prompt, 1, score_prompt=True) for index, prompt in enumerate(prompts)]
    outputs = complete(loaded_rank(settings_for(tmp_path)).engine(), requests)

    batch = Batch.of([Example(prompt, [True] * len(prompt)) for prompt in prompts])
    losses = torch.nn.functional.cross_entropy(
        model.logits(model.forward(batch).hidden), batch.targets, reduction="none"
    )
    served = [-logprobs.chosen for output in outputs for logprobs in output.prompt_logprobs]
    assert losses[batch.targets >= 0].tolist() == pytest.approx(served, abs=2e-3)


@pytest.mark.slow
def test_a_resumed_run_is_the_same_run(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "BATCH_TOKENS", 64)
    monkeypatch.setattr("training.loop.REPORT_STEPS", 1)
    encoder = examples.Encoder(read_vocabulary(SHIPPED))
    whole, resumed = (Training(new_model(), encoder, seed=0, steps=2) for _ in range(2))
    progress = whole.run()
    next(progress)
    whole.save(tmp_path / "state.pt")
    next(progress)
    resumed.resume(tmp_path / "state.pt")
    assert len(list(resumed.run())) == 1
    torch.testing.assert_close(resumed.model.parameters, whole.model.parameters, rtol=0, atol=0)


@pytest.mark.slow
def test_the_script_writes_a_model_that_the_engine_serves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(examples, "BATCH_TOKENS", 256)
    monkeypatch.setattr(train_nano_k3, "TOKENIZER_DIALOGUES", 300)
    train_nano_k3.main(["--output", str(tmp_path), "--steps", "2", "--eager", "--float32"])
    assert "step 2/2" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in SHIPPED.iterdir()}
    (output,) = complete(loaded_rank(settings_for(tmp_path)).engine(), [greedy(0, [1, 2, 3], 4)])
    assert len(output.token_ids) == 4
