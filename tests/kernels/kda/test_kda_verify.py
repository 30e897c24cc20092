from typing import NamedTuple

import pytest
import torch

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.suite import load_kernels
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, ints, kda_inputs, kda_weights, randn, stale

FP32 = torch.float32


class Expected(NamedTuple):
    """After each token of one run, in one layer."""

    outputs: torch.Tensor
    windows: list
    states: list


class Step:
    """Runs in the last slots, in reverse. The spare slots before them, and all records, start as NaN."""

    def __init__(self, lengths, dtype, heads=2, dim=24, taps=4, lower_bound=-5.0, layers=1, spare=1):
        slots, width = spare + len(lengths), 3 * heads * dim
        self.slots = tuple(range(slots - 1, spare - 1, -1))
        self.runs = VerifyMetadata.of(self.slots, lengths, DEVICE)
        self.rows = [
            slice(start, start + length) for start, length in zip(self.runs.table[1].tolist(), lengths, strict=True)
        ]
        self.inputs = [kda_inputs(sum(lengths), heads, dim, dtype) for _ in range(layers)]
        self.weights = [kda_weights(heads, dim, lower_bound, taps) for _ in range(layers)]
        self.window = randn(layers, slots, taps - 1, width, dtype=dtype)
        self.state = randn(layers, slots, heads, dim, dim)
        self.window[:, :spare] = self.state[:, :spare] = torch.nan
        room = layers, slots + 1, max(lengths) + 1
        self.records = Records(stale(*room, width, dtype=dtype), stale(*room, 3, heads, dim))

    def _expect(self, layer, run):
        inputs, weights, slot = self.inputs[layer].rows(self.rows[run]), self.weights[layer], self.slots[run]
        convolved, windows = reference.short_conv(inputs.qkv, weights.conv, self.window[layer, slot])
        outputs, states = reference.kda(inputs._replace(qkv=convolved), weights, self.state[layer, slot])
        return Expected(outputs, windows, states)

    def check_verify(self, kernels, only=None):
        window, state = self.window.clone(), self.state.clone()
        self.expected = {}
        for layer, (inputs, weights) in enumerate(zip(self.inputs, self.weights, strict=True)):
            records = Records(*(each[layer] for each in self.records))
            out = kernels.kda_verify(inputs, weights, window[layer], state[layer], self.runs, records)
            assert (out.dtype, out.shape) == (inputs.gate.dtype, inputs.gate.shape)
            for run in only or range(len(self.rows)):
                self.expected[layer, run] = expected = self._expect(layer, run)
                assert_matches(out[self.rows[run]], expected.outputs, out.dtype)
        assert_unchanged(window, self.window)
        assert_unchanged(state, self.state)
        assert all(each[:, -1].isnan().all() for each in self.records)

    def check_replay(self, kernels, *orders):
        """Each order is a run, its accepted tokens and the slot to write, or None for the run's own."""
        slots = self.slots
        orders = [(run, tokens, slots[run], slots[run] if slot is None else slot) for run, tokens, slot in orders]
        records = Records(*(each.clone() for each in self.records))
        for run in range(len(slots)):
            used = max((tokens for ordered, tokens, *_ in orders if ordered == run), default=0)
            records.qkv[:, slots[run], used:] = records.steps[:, slots[run], used:] = torch.nan
        window, state = self.window.clone(), self.state.clone()

        kernels.kda_replay(window, state, records, ints(orders).T[1:].contiguous())

        for run, tokens, _, target in orders:
            for layer in range(len(state)):
                expected = self.expected[layer, run]
                assert_unchanged(window[layer, target], expected.windows[tokens - 1])
                assert_matches(state[layer, target], expected.states[tokens - 1], FP32)
        others = sorted(set(range(state.shape[1])) - {target for *_, target in orders})
        assert_unchanged(window[:, others], self.window[:, others])
        assert_unchanged(state[:, others], self.state[:, others])


def test_ragged_runs_in_two_layers(kernels, dtype):
    step = Step((2, 1, 5), dtype, heads=1, layers=2)
    step.check_verify(kernels)
    step.check_replay(kernels, (2, 4, None), (1, 1, None))


def test_a_run_longer_than_the_tokens_that_are_prepared_at_once(kernels):
    step = Step((11, 2), FP32, heads=1)
    step.check_verify(kernels)
    step.check_replay(kernels, (0, 10, None))


def test_every_accepted_count_in_place_and_as_a_checkpoint(kernels):
    step = Step((8,), FP32, heads=1, spare=8)
    step.check_verify(kernels)
    step.check_replay(kernels, *((0, tokens, tokens - 1) for tokens in range(1, 9)))
    for tokens in range(1, 9):
        step.check_replay(kernels, (0, tokens, None))


@pytest.mark.parametrize(
    ("heads", "dim", "taps", "lower_bound"), [(2, 128, 4, -5.0), (6, 20, 2, None), (3, 48, 5, None), (4, 8, 3, -5.0)]
)
def test_odd_shapes(kernels, heads, dim, taps, lower_bound):
    step = Step((3,), FP32, heads, dim, taps, lower_bound)
    step.check_verify(kernels)
    step.check_replay(kernels, (0, 2, None))


@pytest.mark.parametrize(("lower_bound", "share"), [(-5.0, 1.0), (None, 1.0), (None, 0.1)])
def test_extreme_decays(kernels, lower_bound, share):
    """A share of the gates is far enough shut to overflow, or to drown its neighbours in a running sum."""
    step = Step((8,), FP32, heads=1, lower_bound=lower_bound)
    decay = step.inputs[0].decay
    shut = torch.rand(decay.shape, device=DEVICE) < share
    decay[shut] = 50 + randn(*decay.shape, scale=1000).abs()[shut]
    step.check_verify(kernels)
    step.check_replay(kernels, (0, 7, None))


def test_nan_in_a_neighbouring_run_stays_there(kernels):
    step = Step((2, 3, 1), FP32, heads=1)
    for tensor in step.inputs[0]:
        tensor[step.rows[1]] = torch.nan
    step.window[:, step.slots[1]] = step.state[:, step.slots[1]] = torch.nan
    step.check_verify(kernels, only=[0, 2])
    step.check_replay(kernels, (0, 2, None), (2, 1, 0))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter's NumPy
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", range(3), ids=["query", "key", "value"])
def test_a_broken_token_shows_in_its_own_output_and_in_no_earlier_one(kernels, part, fault):
    step = Step((5,), FP32, heads=1)
    expected = step._expect(0, 0).outputs
    step.inputs[0].qkv.chunk(3, dim=1)[part][3, 1] = fault
    records = Records(*(each[0] for each in step.records))
    out = kernels.kda_verify(step.inputs[0], step.weights[0], step.window[0], step.state[0], step.runs, records)
    assert_matches(out[:3], expected[:3], FP32)
    assert not out[3].isfinite().all()


@pytest.mark.parametrize("backends", [("torch", "triton"), ("triton", "torch")])
def test_either_backend_replays_the_others_records(backends):
    verifier, replayer = (load_kernels(dict.fromkeys(OPERATORS, backend), DEVICE) for backend in backends)
    step = Step((4, 2), FP32)
    step.check_verify(verifier)
    step.check_replay(replayer, (0, 3, None), (1, 2, None))
