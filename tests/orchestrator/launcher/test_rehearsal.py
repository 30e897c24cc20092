"""The rehearsal's miniature must forgive rounding and expose faults, at K3's depth and with an FP8 cache."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from kimi_launch.orchestrator.config.topology import instance_sizes
from kimi_launch.orchestrator.launcher import rehearsal
from kimi_launch.orchestrator.launcher.rehearsal import NEW_TOKENS, PROMPT_LENGTHS, TOLERANCE, write_miniature
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.preflight.rules import find_problems
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.model.layers.mla import MLAAttention
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.miniature import VOCAB
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for

pytestmark = pytest.mark.slow

RANKS = 16


def answer(rank):
    requests = [greedy(n, [(7 * i + n) % VOCAB for i in range(n)], NEW_TOKENS) for n in PROMPT_LENGTHS]
    return torch.tensor([[each.chosen for each in output.logprobs] for output in complete(rank.engine(), requests)])


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miniature")
    write_miniature(read_config(K3_SHAPES), ParallelConfig(RANKS, RANKS), folder)
    rank = loaded_rank(settings_for(folder, fp8_cache=True, max_batch_size=3, enable_block_reuse=False))
    return rank, answer(rank)


@contextmanager
def restoring(tensors):
    saved = [tensor.clone() for tensor in tensors]
    yield tensors
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)


def test_rounding_stays_far_below_the_tolerance(miniature):
    rank, expected = miniature
    torch.manual_seed(0)
    with restoring([layer.attention.out_proj._weight for layer in rank.model.layers]) as weights:
        for weight in weights:
            weight *= 1 + 1e-6 * torch.randn_like(weight)
        difference = (answer(rank) - expected).abs().max()
    assert 0 < difference < TOLERANCE / 5


def one_ranks_mla_heads(model):
    attentions = [layer.attention for layer in model.layers if isinstance(layer.attention, MLAAttention)]
    return [attention.out_proj._weight.chunk(RANKS, dim=1)[0] for attention in attentions]


def one_ranks_expert(model):
    return [layer.ffn.experts.down.values[0] for layer in model.layers[1:]]


@pytest.mark.parametrize("lost", [one_ranks_mla_heads, one_ranks_expert])
def test_a_lost_share_goes_far_above_it(miniature, lost):
    rank, expected = miniature
    with restoring(lost(rank.model)) as weights:
        for weight in weights:
            weight.zero_()
        difference = (answer(rank) - expected).abs().max()
    assert difference > 10 * TOLERANCE


def test_fp8_activations_are_served_and_then_left_out_of_the_comparison(monkeypatch):
    served = []
    monkeypatch.setattr(rehearsal, "_served", lambda inputs: nullcontext(served.append(inputs.settings)))
    monkeypatch.setattr(rehearsal, "_ask", lambda _, prompts: ([rehearsal.Answer([0], [0.0])] * len(prompts), 0))
    rehearsal.rehearse(read_input(read_recipe("mini", ["tensor_parallel_size=2", "fp8_activations=true"]))[0], print)
    launches = [(each.parallel_config.world_size, each.fp8_activations) for each in served]
    assert launches == [(2, True), (2, False), (1, False)]


def test_the_recipes_collector_gets_none_of_its_traces(monkeypatch):
    servers = []
    monkeypatch.setattr(rehearsal, "_served", lambda inputs: nullcontext(servers.append(inputs.recipe.server)))
    monkeypatch.setattr(rehearsal, "_ask", lambda _, prompts: ([rehearsal.Answer([0], [0.0])] * len(prompts), 0))
    rehearsal.rehearse(read_input(read_recipe("mini", ["server.otlp_traces_endpoint=http://collector"]))[0], print)
    assert [server.otlp_traces_endpoint for server in servers] == [None, None]


@pytest.mark.parametrize("name", ["4x_tep16_gb300", "pd_gb300"])
def test_a_large_fleet_is_cut_down_and_compared_with_one_rank(monkeypatch, name):
    served, status = [], {"failed_handovers": 0, "handed_over_requests": 3}

    def serve(inputs):
        served.append(inputs)
        assert all(code.endswith("memory") for code in find_problems(inputs))  # Those depend on this machine.
        return nullcontext(SimpleNamespace(get=lambda _: status))

    monkeypatch.setattr(rehearsal, "_served", serve)
    monkeypatch.setattr(rehearsal, "_ask", lambda _, prompts, **__: ([rehearsal.Answer([0], [0.0])] * len(prompts), 64))
    rehearsal.rehearse(read_input(read_recipe(name, ["speculative_config=null", "max_layers=8"]))[0], print)
    assert [instance_sizes(each.recipe) for each in served] == [[16, 16], [1]]
    assert [bool(each.recipe.disaggregation) for each in served] == [name == "pd_gb300", False]


@pytest.mark.parametrize(("succeeded", "failed"), [(0, 0), (2, 1)])
def test_a_handover_that_fails_or_never_happens_fails_the_rehearsal(succeeded, failed):
    server = SimpleNamespace(get=lambda _: {"handed_over_requests": succeeded, "failed_handovers": failed})
    with pytest.raises(LaunchError, match=f"{succeeded} handovers succeeded and {failed} failed"):
        rehearsal._handed_over(server)
