"""The tower against the golden features, and images on their way through the engine."""

import random
from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.messages import Image, Pixels, SamplingParams
from kimi_launch.workers.model import vision
from kimi_launch.workers.runner.image_encoder import ImageEncoder
from kimi_launch.workers.scheduler.encoder_cache import EncoderCache
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import ImagePart, Prefill
from tests.support.golden import LOGIT_TOLERANCE, golden_tensors
from tests.support.images import PAD, TWO_IMAGES, golden_pixels, noise, with_images
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for
from tests.support.workers.ranks import running_ranks

pytestmark = pytest.mark.slow

FEATURE_TOLERANCE = 1e-4
TEXT = list(range(10, 80))


def features_of(rank, pixels):
    part = ImagePart(0, pixels.width * pixels.height // 28**2, 0, (pixels, 0))
    return ImageEncoder(rank.model).rows([Prefill(0, 0, [], False, [], images=(part,))], 0).features.float().cpu()


def check_golden_features(rank):
    for index, pixels in enumerate(golden_pixels()):
        expected = golden_tensors("mini-k3")[f"image{index}.features"]
        torch.testing.assert_close(features_of(rank, pixels), expected, rtol=0, atol=FEATURE_TOLERANCE)


def two_images(request_id):
    return with_images(request_id, TWO_IMAGES["prompt"], golden_pixels())


def logprobs(output):
    return [each.chosen for each in output.logprobs]


def assert_golden(output):
    assert output.token_ids == TWO_IMAGES["greedy"]
    assert logprobs(output) == pytest.approx(TWO_IMAGES["logprobs"], abs=LOGIT_TOLERANCE)


def assert_alike(ours, theirs):
    assert ours.token_ids == theirs.token_ids
    assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=LOGIT_TOLERANCE)


@pytest.fixture(scope="module")
def uncached():
    rank = loaded_rank(settings_for(enable_block_reuse=False))
    return lambda request: complete(rank.engine(), [request])[0]


@pytest.mark.parametrize("piece", [8192, 20])
def test_the_features_are_the_golden_ones(piece, monkeypatch):
    monkeypatch.setattr(vision, "TOWER_PIECE_PATCHES", piece)
    check_golden_features(loaded_rank(settings_for(max_layers=1)))


def test_bfloat16_features_are_near_them():
    ours = features_of(loaded_rank(settings_for(max_layers=1, dtype="bfloat16")), golden_pixels()[1])
    expected = golden_tensors("mini-k3")["image1.features"]
    assert (ours - expected).norm() < 0.03 * expected.norm()


def test_each_channel_has_its_own_mean_and_spread():
    rank = loaded_rank(settings_for(max_layers=1))
    plain = Pixels(bytes([255, 0, 255]) * 28 * 28, 28, 28)
    scaled = Pixels(bytes([51, 102, 204]) * 28 * 28, 28, 28, mean=(0.1, 0.6, 0.4), std=(0.1, 0.2, 0.4))
    torch.testing.assert_close(features_of(rank, scaled), features_of(rank, plain), rtol=0, atol=FEATURE_TOLERANCE)


@pytest.mark.parametrize("step_tokens", [2048, 7])
def test_two_images_are_encoded_once_for_all_chunks_and_choices(step_tokens):
    rank = loaded_rank(settings_for(max_num_tokens=step_tokens, max_batch_size=3))
    for output in complete(rank.engine(), [two_images(index) for index in range(3)]):
        assert_golden(output)
    assert rank.status().images_encoded == 2


@pytest.mark.parametrize("layout", [ParallelConfig(2, 2), ParallelConfig(2, 2, dp_size=2)], ids=["TEP2", "DEP2"])
def test_two_images_on_two_ranks(layout):
    requests = [two_images(0), greedy(1, TEXT[:3], 4), two_images(3)]
    with running_ranks(settings_for(parallel_config=layout, max_num_tokens=11), check_golden_features) as ranks:
        first, _, last = ranks.complete(requests)
    assert_golden(first)
    assert_golden(last)


def test_an_image_in_a_cached_prefix_is_not_encoded_again(uncached):
    rank = loaded_rank(settings_for(max_seq_len=128))
    engine, request = rank.engine(), with_images(0, [1, PAD, *TEXT], [noise(0, 3, 2)], 2)
    complete(engine, [request])
    complete(engine, [with_images(1, [PAD], [noise(1, 25, 5)], 1)])  # overwrites its features
    (again,) = complete(engine, [request])
    assert (again.cached_tokens, rank.status().images_encoded) == (64, 2)
    assert_alike(again, uncached(request))


def test_a_prefix_may_end_inside_an_image_whose_features_are_gone(uncached):
    rank = loaded_rank(settings_for(max_seq_len=128))
    engine, request = rank.engine(), with_images(0, [*TEXT[:60], PAD, 5], [noise(0, 4, 3)], 2)
    complete(engine, [request])
    complete(engine, [with_images(1, [PAD], [noise(1, 25, 5)], 1)])
    (again,) = complete(engine, [request])
    assert (again.cached_tokens, rank.status().images_encoded) == (64, 3)
    assert_alike(again, uncached(request))


def test_the_same_text_with_other_images_never_hits_their_entry(uncached):
    engine = loaded_rank(settings_for()).engine()
    requests = [with_images(0, [1, PAD, PAD, *TEXT], [noise(a, 2, 2), noise(b, 2, 2)], 2) for a, b in [(0, 1), (1, 0)]]
    requests.append(replace(requests[0], images=()))
    for cached in (0, 64):
        for request in requests:
            (output,) = complete(engine, [request])
            assert output.cached_tokens == cached
            assert_alike(output, uncached(request))


def test_images_that_overwrite_each_other_within_a_step(uncached):
    engine = loaded_rank(settings_for(max_seq_len=32)).engine()
    requests = [with_images(i, [i, PAD], [noise(i % 2, 5, 4)], 2) for i in range(3)]
    for request, output in zip(requests, complete(engine, requests), strict=True):
        assert_alike(output, uncached(request))


def test_a_last_pad_that_runs_alone_still_gets_its_feature(uncached):
    request = with_images(0, [1, 2, 3, PAD], [noise(0, 3, 2)], 2)
    (output,) = complete(loaded_rank(settings_for(max_num_tokens=8, max_batch_size=1)).engine(), [request])
    assert_alike(output, uncached(request))


def test_a_generated_pad_is_an_ordinary_token(uncached):
    request = with_images(0, [1, PAD], [noise(0, 2, 2)], 2)
    forced = uncached(replace(request, sampling=SamplingParams(logprobs=0, logit_bias={PAD: 100.0})))
    scored = uncached(replace(request, prompt=[*request.prompt, PAD, PAD], max_tokens=0, score_prompt=True))
    assert forced.token_ids == [PAD, PAD]
    assert logprobs(forced) == pytest.approx([each.chosen for each in scored.prompt_logprobs[-2:]], abs=LOGIT_TOLERANCE)


def test_a_cancel_inside_an_image_harms_no_later_request():
    engine = loaded_rank(settings_for(max_num_tokens=16)).engine()
    engine.scheduler.add_request(two_images(0))
    engine.step()
    engine.scheduler.abort_request(0)
    assert_golden(*complete(engine, [two_images(1)]))


def test_random_weights_see_images():
    engine = loaded_rank(settings_for(checkpoint=None, max_layers=2, dtype="bfloat16")).engine()
    first, second = complete(engine, [with_images(seed, [1, PAD], [noise(seed, 2, 1)], 1) for seed in range(2)])
    assert first.finish_reason == second.finish_reason == "length"
    assert logprobs(first) != logprobs(second)


def test_the_ring_always_points_at_the_right_rows():
    ring, buffer, chance = EncoderCache(10), [None] * 10, random.Random(0)
    for _ in range(2000):
        length, salt, skipped = chance.randint(1, 10), chance.choice([None, "salt"]), chance.randrange(4)
        request = greedy(0, [], cache_salt=salt, images=(Image(str(length), 0, length, Pixels(b"", 0, 0)),))
        rows = [(length, salt, row) for row in range(length)]
        for part in ring.parts(request, skipped, 10):
            if part.encode:
                buffer[part.encode[1] : part.encode[1] + length] = rows
            assert buffer[part.source : part.source + part.length] == rows[skipped:]
        assert len(buffer) == 10
