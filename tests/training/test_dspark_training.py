import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from training import train_nano_k3_dspark
from training.batch import IGNORED
from training.data.conversations import TASKS
from training.data.examples import Encoder
from training.dspark import loop, yarn
from training.dspark.acceptance import answer_traces, replay
from training.dspark.checkpoint import read_drafter
from training.dspark.confidence import calibration_error
from training.dspark.shape import SHIPPED_DRAFTER, drafter_config
from training.dspark.traces import Trace
from training.evaluation import held_out
from training.export import write_model
from training.restore import read_model
from training.shape import SHIPPED


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, threads that share such small products mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def target():
    return read_model(SHIPPED, torch.float32)


@pytest.fixture(scope="module")
def drafter(target):
    return read_drafter(SHIPPED_DRAFTER, target)


@pytest.fixture(scope="module")
def answers(target):
    dialogues = [dialogue for task in TASKS for dialogue in held_out(task, 6)]
    return answer_traces(target, Encoder(read_vocabulary(SHIPPED)), dialogues)


def test_a_restored_target_exports_the_same_values(target, tmp_path):
    write_model(target, tmp_path)
    torch.testing.assert_close(read_model(tmp_path, torch.float32).parameters, target.parameters, rtol=0, atol=0)


def test_yarn_gives_the_published_drafters_values():
    pairs = torch.arange(32)
    slowed = ((pairs - 15) / 11).clamp(0, 1)
    expected = 50000 ** (-pairs / 32) * (1 - slowed + slowed / 32)
    torch.testing.assert_close(yarn.frequencies(64, 50000.0), expected, rtol=1e-5, atol=0)
    assert yarn.softmax_scale(192) == pytest.approx(0.1308608)


def test_a_continuation_ends_with_the_turn_or_where_the_target_leaves_the_text():
    choices = torch.tensor([IGNORED, 12, 13, 99, 15, 16, IGNORED, IGNORED])
    trace = Trace(torch.arange(10, 18), torch.empty(8, 0), choices)
    assert trace.anchors.tolist() == [2, 3, 4, 5]
    assert trace.continuations(torch.tensor([2, 4])).tolist() == [[13, 99] + [IGNORED] * 5, [15, 16] + [IGNORED] * 5]


@torch.no_grad()
def test_a_block_sees_neither_other_blocks_nor_the_taps_from_its_anchor_on(drafter, answers):
    other, trace = random.Random(0).sample(answers, 2)
    together = drafter.forward([other, trace], [other.anchors, trace.anchors]).logits[len(other.anchors) + 3]
    anchor = trace.anchors[3:4]
    alone = drafter.forward([replace(trace, taps=trace.taps[: int(anchor)])], [anchor]).logits[0]
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-3)


def test_the_shipped_drafter_has_the_scripts_shape_and_the_targets_embedding(drafter):
    assert json.loads((SHIPPED_DRAFTER / "config.json").read_text()) == drafter_config()
    tensors = load_file(SHIPPED_DRAFTER / "model.safetensors")
    assert len(tensors) == 8 + 12  # at the top level, and in the layer
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert torch.equal(tensors["embed_tokens.weight"].float(), drafter.embedding)


@pytest.mark.slow
def test_the_shipped_drafter_is_accepted_about_as_often_as_it_expects(drafter, answers):
    result = replay(drafter, answers)
    assert result.tokens / result.steps > 3.5
    assert calibration_error(drafter.confidence(result.features), result.passed) < 0.06


@pytest.mark.slow
def test_the_script_writes_a_drafter_and_measures_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "SEQUENCES", 2)
    monkeypatch.setattr(train_nano_k3_dspark, "CALIBRATION_DIALOGUES", 2)
    monkeypatch.setattr(train_nano_k3_dspark, "HELD_OUT_DIALOGUES", 1)
    train_nano_k3_dspark.main(["--output", str(tmp_path), "--steps", "2", "--dialogues", "3", "--float32"])
    printed = capsys.readouterr().out
    assert "step 2/2" in printed
    assert "| all |" in printed
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in SHIPPED_DRAFTER.iterdir()}
