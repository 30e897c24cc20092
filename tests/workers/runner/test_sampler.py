from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.step import NOT_FINITE, NewRequestData
from tests.support.noise import keyed_noise
from tests.support.workers.engines import DEVICE, settings_for

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15], device=DEVICE)
DRAWS = 40_000


def sampler_with(*settings, vocab=5, prompt=(), output=(), **stopping):
    engine = settings_for()
    engine = replace(engine, model=replace(engine.model, vocab_size=vocab))
    sampler = Sampler(
        ModelContext(
            engine, ParallelState(engine.parallel_config, 0, DEVICE), load_kernels(engine.kernels.backends(), DEVICE)
        )
    )
    for slot, sampling in enumerate(settings, 1):
        sampler.add_request(NewRequestData(slot, sampling, list(prompt), list(output), **stopping))

    def sample(logits, slots, positions, allowed=None):
        return sampler.sample(logits, np.array(slots), np.array(positions), allowed)

    return SimpleNamespace(sample=sample, add_request=sampler.add_request)


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ({"temperature": 1.0}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 1.0, "top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1.0, "top_k": 10**9}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 1.0, "top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1.0, "top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1.0, "top_p": 0.8, "top_k": 3}, [0, 0.4, 0, 0.3, 0]),  # 0.7 of 0.85 is enough
        ({"temperature": 1.0, "top_p": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30, "top_p": 0.9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "min_p": 0.37}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1.0, "min_p": 0.38}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1.0, "min_p": 1.0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "min_p": 1e-300}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.0, "min_p": 0.5}, [0, 1, 0, 0, 0]),
        ({"temperature": 0.5, "min_p": 0.2}, [0, 0.16, 0, 0.09, 0]),  # after the temperature
        ({"temperature": 1.0, "min_p": 0.3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),  # before top-p: 0.7 of 0.85
        ({"temperature": 1.0, "min_p": 0.3, "logit_bias": {1: -100.0}}, [0.1, 0, 0, 0.3, 0.15]),
        ({"temperature": 1.0, "logit_bias": {1: -100.0, 2: 0.693147}}, [0.1, 0, 0.1, 0.3, 0.15]),
    ],
)
def test_draws_follow_the_distribution(fields, shares):
    token_ids = sampler_with(SamplingParams(**fields)).sample(
        PROBABILITIES.log().expand(DRAWS, -1), [1] * DRAWS, range(DRAWS)
    )
    seen, expected = token_ids.bincount(minlength=5).cpu() / DRAWS, torch.tensor(shares) / sum(shares)
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_choices_that_share_a_prompt_and_a_bias_have_them_read_once():
    class Prompt(list):
        def __array__(self, dtype=None, copy=None):
            reads.append("prompt")
            return np.array(list(self), dtype)

    class Bias(dict):
        def values(self):
            reads.append("bias")
            return super().values()

    reads, sampler, prompt = [], sampler_with(), Prompt([3])
    shared = SamplingParams(repetition_penalty=9.0, logit_bias=Bias({1: -100.0}))
    for slot in (1, 2, 2):
        sampler.add_request(NewRequestData(slot, shared, prompt, []))
    sampler.add_request(NewRequestData(1, SamplingParams(repetition_penalty=9.0, logit_bias={0: -100.0}), [1], []))
    assert sorted(reads) == ["bias", "prompt"]
    sampler.add_request(NewRequestData(3, shared, prompt, []))
    assert sampler.sample(PROBABILITIES.log().expand(3, -1), [1, 2, 3], [0] * 3).tolist() == [3, 4, 4]


def test_a_draw_does_not_depend_on_its_neighbours():
    rows = [
        SamplingParams(temperature=1.0, seed=5),
        SamplingParams(),
        SamplingParams(temperature=2.0, top_p=0.5, presence_penalty=1.0),
        SamplingParams(temperature=1.0, min_p=0.5),
    ]
    logits = torch.randn(4, 300, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for position in range(20):
        together = sampler_with(*rows, vocab=300).sample(logits, [1, 2, 3, 4], [position] * 4)
        alone = [sampler_with(row, vocab=300).sample(logits[i : i + 1], [1], [position]) for i, row in enumerate(rows)]
        assert torch.equal(together, torch.cat(alone))


def test_noise_differs_with_each_part_of_its_key_and_not_with_the_vocabulary():
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (-1, 0, 0), (2**63, 0, 0), (1, 1, 0), (1, 0, 1)]
    noise = keyed_noise(keys, 50_000)
    assert (noise.corrcoef().cpu() - torch.eye(len(keys))).abs().max() < 0.02
    assert noise.mean().item() == pytest.approx(0.5772, abs=0.01)
    assert noise.var().item() == pytest.approx(1.6449, abs=0.02)
    torch.testing.assert_close(keyed_noise(keys, 100), noise[:, :100])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2.0}, [1, 0, 0, 0, 0]),  # token 0 is in the prompt
    ],
)
def test_penalties_follow_the_history(fields, expected):
    logits = torch.tensor([[3.0, 2.0, -1.0, -2.0, -3.0]], device=DEVICE)
    sampler = sampler_with(SamplingParams(**fields), prompt=[0])
    assert [sampler.sample(logits, [1], [i]).item() for i in range(5)] == expected
    resumed = sampler_with(SamplingParams(**fields), prompt=[0], output=expected[:2])
    assert [resumed.sample(logits, [1], [i]).item() for i in range(2, 5)] == expected[2:]


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(temperature=1.0, min_p=1.0)])
@pytest.mark.parametrize(
    ("stop_ids", "grammar", "early", "later"),
    [
        ({1}, None, 3, 1),
        ({1, 3, 99}, None, 4, 1),
        ({0, 1, 2, 3, 4}, None, 1, 1),
        ({1}, 0b00111, 0, 1),
        ({1, 3}, 0b01100, 2, 3),
        ({1, 3}, 0b01000, 3, 3),  # the grammar has ended
    ],
)
def test_a_short_sequence_stops_only_if_nothing_else_is_allowed(sampling, stop_ids, grammar, early, later):
    sampler = sampler_with(sampling, stop_ids=frozenset(stop_ids), min_length=7)
    logits, allowed = PROBABILITIES.log().repeat(2, 1), grammar and dict.fromkeys([0, 1], grammar.to_bytes(4, "little"))
    assert sampler.sample(logits, [1, 1], [5, 6], allowed).tolist() == [early, later]
    assert torch.equal(logits[0], PROBABILITIES.log())  # the log-probabilities are read from these
    sampler.add_request(NewRequestData(1, sampling, [], [], frozenset(stop_ids)))
    assert sampler.sample(logits, [1, 1], [5, 6], allowed).tolist() == [later, later]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("fields", "stopping"),
    [
        ({"top_p": 0.1, "frequency_penalty": 1.0}, {}),
        ({"min_p": 0.9}, {}),
        ({"min_p": 0.9}, {"stop_ids": frozenset([3]), "min_length": 7}),
    ],
)
def test_logits_that_are_not_finite_fail_their_row_alone(bad, fields, stopping):
    logits = PROBABILITIES.log().repeat(2, 1)
    logits[0, 3] = bad
    row = SamplingParams(temperature=1.0, **fields)
    assert sampler_with(row, row, **stopping).sample(logits, [1, 2], [0, 0]).tolist() == [NOT_FINITE, 1]
