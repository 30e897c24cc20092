"""The engine's drafts against those of a naive DSpark, on random weights."""

import json
import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.model.layers.rope import Rope
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner.cpu_graphs import TapeCapturer, replays_steps
from kimi_launch.workers.runner.spec_decode import dspark_proposer as drafter_module
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.configs import odd_k3
from tests.support.drafters import drafter_config, k31_design, write_drafter
from tests.support.dspark_reference import DSparkReference, yarn
from tests.support.golden import K3_SHAPES
from tests.support.noise import keyed_noise
from tests.support.reference import Reference
from tests.support.workers.engines import complete, loaded_rank, settings_for
from tests.support.workers.ranks import running_ranks
from tests.support.workers.scripted_drafter import draft_from, slot_owners

pytestmark = pytest.mark.slow

K = 4
PAGE = 8
CONFIDENCE_TOLERANCE = 1e-4  # relative


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    write_random_checkpoint(odd_k3("kmkmk"), folder)
    return folder


@pytest.fixture(autouse=True)
def _whole_drafts(monkeypatch):
    monkeypatch.setattr(drafter_module, "MIN_CONFIDENCE", 0.0)


def request(number, tokens, max_tokens=8, **sampling):
    """Its seed is its id, by which the plans show whose a slot is."""
    prompt = random.Random(number).choices(range(500), k=tokens)
    return Request(id=number, prompt=prompt, max_tokens=max_tokens, sampling=SamplingParams(seed=number, **sampling))


def watch(log, texts, rank):
    """Log each proposal as (request, the anchor's position, its confident drafts, the tokens that its step kept).

    With the requests' whole `texts`, the next step gets drafts of which 0, 1, 2... are right in their place.
    """
    proposer, owners, last = rank.runner.proposer, slot_owners(rank.runner), {}
    draft = proposer._draft

    def watched(longest, noisy, inputs):
        values, (_, positions, slots, *_) = draft(longest, noisy, inputs), inputs
        on_host(note, values, positions, slots)
        return values

    def note(values, positions, slots):
        drafts, lengths = drafter_module.Proposals(slots.tolist(), values.cpu()).read()
        for slot, position in zip(slots.tolist(), positions[:, 0].tolist(), strict=True):
            owner = owners[slot]
            kept, last[owner] = position - last.get(owner, position - 1), position
            if rank.parallel_state.attn_tp_group.rank == 0:
                with log.open("a") as file:
                    print(json.dumps([owner, position, drafts[slot][: lengths[slot]], kept]), file=file)

    proposer._draft = watched
    if texts:
        draft_from(texts, rank.runner)
    for graph in proposer.graphs.values():
        graph._function = partial(proposer._draft, *graph._function.args)
    if replays_steps(rank.model.ctx):
        capturer = TapeCapturer()
        for graph in proposer.graphs.values():
            graph.capture(capturer)


def watch_rank(log, texts, rank):
    drafter_module.MIN_CONFIDENCE = 0.0
    if rank.runner.proposer:
        watch(log, texts, rank)


class Pair:
    """An engine's settings and the naive drafter, for one drafter's config."""

    def __init__(self, target, folder, reading="prefix", config=None, **settings):
        write_drafter(drafter_config(read_config(target), **config or {}), folder)
        drafter = replace(read_drafter_config(folder), taps=reading)
        drafting = {"drafter": drafter, "drafter_checkpoint": folder, "max_draft_len": K, "draft_backoff": False}
        self.plain = settings_for(target, tokens_per_block=PAGE, max_seq_len=256, max_batch_size=4)
        self.settings = replace(self.plain, **drafting | settings)
        self.naive = DSparkReference(folder, Reference(target), reading)
        self.log = folder / "proposals"

    def texts(self, requests):
        """By plain decoding."""
        outputs = complete(loaded_rank(self.plain).engine(), requests)
        return {each.id: each.prompt + output.token_ids for each, output in zip(requests, outputs, strict=True)}

    def engine(self, texts=None):
        rank = loaded_rank(self.settings)
        watch(self.log, texts, rank)
        return rank.engine()

    def take_proposals(self):
        proposals = [json.loads(line) for line in self.log.read_text().splitlines()]
        self.log.unlink()
        return proposals

    def expected(self, token_ids, sampling, context=None):
        position, count, window = (
            len(token_ids) - 1,
            self.settings.max_draft_len,
            self.settings.drafter.mla.sliding_window,
        )
        keys = [(sampling.seed, sampling.choice, position + row) for row in range(count)]
        noise = sampling.temperature * keyed_noise(keys, self.settings.model.vocab_size)
        first_visible = max(position - window, 0) // PAGE * PAGE if window else 0
        return self.naive.propose(token_ids, count, first_visible, noise, context)

    def check(self, requests, outputs):
        """Returns how many tokens each step before a proposal had kept."""
        proposals = self.take_proposals()
        for each, output in zip(requests, outputs, strict=True):
            text, own = each.prompt + output.token_ids, [found for owner, *found in proposals if owner == each.id]
            assert own[0][0] == len(each.prompt)
            assert len(own) > 2
            context = self.naive.context(text)
            for position, drafts, _ in own:
                assert drafts == self.expected(text[: position + 1], each.sampling, context).drafts, (each.id, position)
        return [kept for *_, kept in proposals]


def test_the_naive_rotation_gives_the_published_drafters_figures():
    config = json.loads((K3_SHAPES.with_name("kimi-k3-dspark-shapes") / "config.json").read_text())
    frequencies, sharpening, amplitude = yarn(config["rope_parameters"], 64)
    stretches = [min(max((pair - 15) / 11, 0), 1) for pair in range(32)]
    assert frequencies.tolist() == pytest.approx([5e4 ** (-i / 32) * (1 - t + t / 32) for i, t in enumerate(stretches)])
    assert 192**-0.5 * sharpening == pytest.approx(0.1308608, abs=1e-7)
    assert amplitude == 1


def test_k31s_drafter_has_unscaled_rotations_and_a_plain_softmax_scale():
    rope = Rope(read_drafter_config(K3_SHAPES.with_name("kimi-k3.1-dspark-shapes")), torch.device("cpu"))
    assert rope.score_factor == 1
    assert rope.rotations(torch.tensor([1]))[0, 2:4].tolist() == pytest.approx(
        [math.cos(1e6 ** (-1 / 32)), math.sin(1e6 ** (-1 / 32))]
    )


CASES = {
    "prefix": {},
    "mixture": {"reading": "mixture"},
    "prefix at the ends of blocks": {"config": {"target_layer_ids": [1, 3]}},
    "mixture at the ends of blocks": {"reading": "mixture", "config": {"target_layer_ids": [1, 3]}},
    "window": {"config": {"sliding_window": 11}},
    "chunked prefill": {"max_num_tokens": 13},
    "one draft": {"max_draft_len": 1},
    "no confidence head": {"config": {"enable_confidence_head": False, "confidence_head_with_markov": False}},
    "a large epsilon": {"config": {"rms_norm_eps": 0.3}},
    "K3.1's design": {"config": k31_design()},
}


@pytest.mark.parametrize("case", [*CASES, pytest.param("window", marks=pytest.mark.numba, id="numba")])
def test_drafts_are_the_naive_ones(target, tmp_path, case):
    pair, requests = Pair(target, tmp_path, **CASES[case]), [request(0, 1), request(1, 14), request(2, 53)]
    pair.check(requests, complete(pair.engine(), requests))


@pytest.mark.numba
def test_drafts_outlast_the_next_steps_tapes(target, tmp_path):
    """A pipeline's last stage reads a step's results in a thread, while it runs the next."""
    rank, steps = loaded_rank(Pair(target, tmp_path).settings), []
    start = rank.runner.start

    def start_and_read(plan):
        step = start(plan)
        steps.append((step, step.read().drafts))
        return step

    rank.runner.start = start_and_read
    complete(rank.engine(), [request(0, 14)])
    assert sum(bool(drafts) for _, drafts in steps) > 2
    assert [step.read().drafts for step, _ in steps] == [drafts for _, drafts in steps]


def test_drafts_are_sampled_with_the_targets_noise(target, tmp_path):
    pair = Pair(target, tmp_path)
    requests = [request(7, 9, temperature=1.0), request(8, 20), request(9, 5, temperature=0.4, choice=2)]
    pair.check(requests, complete(pair.engine(), requests))


@pytest.mark.parametrize("case", ["prefix", "window"])
def test_drafts_after_every_accepted_count(target, tmp_path, case):
    pair, requests = Pair(target, tmp_path, **CASES[case]), [request(0, 3, 24), request(1, 30, 24, temperature=1.0)]
    kept = pair.check(requests, complete(pair.engine(pair.texts(requests)), requests))
    assert set(kept) == set(range(1, K + 2))


def test_drafts_after_a_cached_prefix(target, tmp_path):
    pair, requests = Pair(target, tmp_path), [request(0, 2 * PAGE + 3)]
    engine = pair.engine()
    for cached in (0, 2 * PAGE):
        outputs = complete(engine, requests)
        assert outputs[0].cached_tokens == cached
        pair.check(requests, outputs)


@pytest.mark.parametrize(
    "case",
    [
        {},
        CASES["mixture"],
        CASES["a large epsilon"],
        CASES["K3.1's design"],
        {"config": {"confidence_head_with_markov": False}},
    ],
)
def test_drafts_are_cut_where_the_running_confidence_falls_short(target, tmp_path, monkeypatch, case):
    """Limits just either side of each product also pin the hidden states, far more finely than an argmax does."""
    pair, asked = Pair(target, tmp_path, enable_block_reuse=False, **case), request(0, 21, 4)
    engine = pair.engine()
    expected = pair.expected(pair.texts([asked])[0][: len(asked.prompt) + 1], asked.sampling)
    for row in range(K):
        for kept, side in ((row + 1, -1), (row, 1)):
            limit = math.prod(expected.confidences[: row + 1].tolist()) * (1 + side * CONFIDENCE_TOLERANCE)
            monkeypatch.setattr(drafter_module, "MIN_CONFIDENCE", limit)
            complete(engine, [asked])
            assert pair.take_proposals()[0][1:3] == [len(asked.prompt), expected.drafts[:kept]]


@pytest.mark.parametrize("case", ["K3.1's design", "window"])
def test_tep2_with_dcp2(target, tmp_path, case):
    pair = Pair(target, tmp_path, parallel_config=ParallelConfig(2, 2, dcp_size=2), max_num_tokens=19, **CASES[case])
    requests = [request(0, 2, 24), request(1, 37, 24, temperature=0.7)]
    with running_ranks(pair.settings, partial(watch_rank, pair.log, pair.texts(requests))) as ranks:
        outputs = ranks.complete(requests)
    assert set(pair.check(requests, outputs)) == set(range(1, K + 2))


@pytest.mark.parametrize(
    ("layout", "partition", "case"),
    [
        (ParallelConfig(1, 1, pp_size=3), (1, 2, 2), "prefix"),  # A tapped layer ends each stage.
        (ParallelConfig(1, 1, pp_size=4), (2, 1, 1, 1), "mixture at the ends of blocks"),
        (ParallelConfig(2, 2, dcp_size=2, pp_size=2), (3, 2), "mixture"),
        (ParallelConfig(2, 2), (), "prefix"),  # In one stage, each rank reads a slice of the taps' matrix.
    ],
)
def test_taps_cross_the_stages(target, tmp_path, layout, partition, case):
    sizes = {"max_num_tokens": 19, "min_sequence_parallel_tokens": 7, "cuda_graph_batch_sizes": (1, 2)}
    pair = Pair(
        target,
        tmp_path,
        parallel_config=layout,
        pp_partition=partition,
        moe_split_projections=True,
        **sizes,
        **CASES[case],
    )
    requests = [request(0, 2, 24), request(1, 37, 24, temperature=0.7)]
    with running_ranks(pair.settings, partial(watch_rank, pair.log, pair.texts(requests))) as ranks:
        outputs = ranks.complete(requests)
    assert set(pair.check(requests, outputs)) == set(range(1, K + 2))
