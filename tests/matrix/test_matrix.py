from collections import Counter
from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.messages import Logprobs
from tests.matrix.judge import Judge
from tests.matrix.trial import FEATURES, FLEET_FEATURES, run_trial
from tests.support.golden import MODELS, golden_tensors
from tests.support.images import TWO_IMAGES, golden_pixels, with_images
from tests.support.reference import Reference
from tests.support.vision_reference import image_features
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for

SEEDS = (1, 3, 18, 25, 29, 30, 56, 62, 63, 86)  # a few that have every feature between them
K3 = MODELS["mini-k3"]


@pytest.mark.slow
def test_an_answer_does_not_depend_on_how_it_was_served(tmp_path):
    tally = sum((run_trial(seed, tmp_path / str(seed)) for seed in SEEDS), Counter())
    assert [feature for feature in FEATURES | FLEET_FEATURES if not tally[feature]] == []
    assert tally["tokens checked"] > 10 * tally["tokens after a router's close call"]


@pytest.mark.slow
@pytest.mark.numba
def test_nor_does_it_through_the_numba_kernels(tmp_path):
    tally = sum((run_trial(seed, tmp_path / str(seed), "numba") for seed in SEEDS[:3]), Counter())
    assert tally["Numba with tapes"]
    assert tally["tokens checked"] > 10 * tally["tokens after a router's close call"]


@pytest.mark.slow
def test_the_naive_model_gives_the_golden_answer_about_images():
    request = with_images(0, TWO_IMAGES["prompt"], golden_pixels())
    features = {image.start: image_features(K3, image.pixels) for image in request.images}
    for index, rows in enumerate(features.values()):
        torch.testing.assert_close(rows.float(), golden_tensors("mini-k3")[f"image{index}.features"], rtol=0, atol=1e-4)
    rows = Reference(K3).logits(request.prompt + TWO_IMAGES["greedy"][:-1], features)[-16:].log_softmax(1)
    assert rows.argmax(1).tolist() == TWO_IMAGES["greedy"]
    assert rows.amax(1).tolist() == pytest.approx(TWO_IMAGES["logprobs"], abs=1e-3)


def test_the_judge_sees_each_kind_of_wrong_answer():
    settings, request = settings_for(max_layers=2), greedy(0, [5, 6, 7], 3)
    (output,) = complete(loaded_rank(settings).engine(), [request])
    judge, sampling = Judge(K3, Reference(K3, 2), settings), request.sampling
    assert judge.check(request, output)["tokens checked"] == 3
    for asked, answered in [
        (request, replace(output, logprobs=[Logprobs(each.chosen + 0.01, []) for each in output.logprobs])),
        (replace(request, max_tokens=4), output),
        (replace(request, stop_ids=frozenset(output.token_ids[:1])), output),
        (replace(request, sampling=replace(sampling, temperature=5.0)), output),
        (replace(request, sampling=replace(sampling, logit_bias={output.token_ids[2]: -20.0})), output),
    ]:
        with pytest.raises(AssertionError):
            judge.check(asked, answered)


def test_the_judge_sees_min_p_or_min_tokens_ignored():
    settings, plain = settings_for(max_layers=2), greedy(0, [5, 6, 7], 3)
    hot = replace(plain, id=1, sampling=replace(plain.sampling, temperature=60.0))
    brief = replace(plain, id=2, sampling=replace(plain.sampling, logit_bias={9: 40.0}), stop_ids=frozenset([9]))
    limited = [replace(hot, sampling=replace(hot.sampling, min_p=0.99)), replace(brief, min_tokens=1)]
    engine, judge = loaded_rank(settings).engine(), Judge(K3, Reference(K3, 2), settings)
    for request, right, wrong in zip(limited, complete(engine, limited), complete(engine, [hot, brief]), strict=True):
        assert judge.check(request, right)["tokens checked"]
        with pytest.raises(AssertionError, match=r"min-p|min_tokens"):
            judge.check(request, wrong)
