"""Whether an output is the naive model's, token by token."""

import math
from collections import Counter

import torch

from tests.support.noise import keyed_noise
from tests.support.vision_reference import image_features

TOLERANCE = 1e-3  # of a log-probability: FP32 against FP64
# FP32's rounding carries a few rows or activations over to the next FP8 value, which is up to an eighth larger.
FP8_TOLERANCE = 3e-2
CLOSE_CALL = 1e-5  # between a router's last chosen expert and the next; FP32 may then choose the other


class Judge:
    def __init__(self, folder, reference, settings):
        self.folder, self.reference, self.settings = folder, reference, settings
        self.tolerance = FP8_TOLERANCE if settings.fp8_cache or settings.fp8_activations else TOLERANCE

    def check(self, request, output):
        """Raises `AssertionError`, or returns how many tokens it checked and how many it had to leave."""
        self._check_ending(request, output)
        token_ids, first = request.prompt + output.token_ids, len(request.prompt) - 1
        features = {image.start: image_features(self.folder, image.pixels) for image in request.images}
        logits = self.reference.logits(token_ids[:-1], features)
        sure = self.sure_positions()
        scores = dict(enumerate(output.prompt_logprobs or [])) | dict(enumerate(output.logprobs or [], first))
        assert len(scores) == first * request.score_prompt + len(output.token_ids) * (output.logprobs is not None)
        assert (output.logprobs is None) == (request.sampling.logprobs is None)
        for position in sure:
            row = logits[position]
            if position in scores:
                self._check_scores(scores[position], row.log_softmax(0), token_ids[position + 1], request.sampling)
            if position >= first:
                self._check_token(request, token_ids[: position + 1], row, token_ids[position + 1])
        checked = sum(position >= first for position in sure)
        return Counter({"tokens checked": checked, "tokens after a router's close call": len(logits) - first - checked})

    def sure_positions(self):
        """Returns those of the reference's last pass that come before a router's first close call."""
        return range(int((self.reference.router_margins > CLOSE_CALL).cumprod(0).sum()))

    def _check_ending(self, request, output):
        *earlier, last = output.token_ids or [None]
        assert not request.stop_ids.intersection(earlier), "it ran past a stop token"
        assert output.finish_reason == ("stop" if last in request.stop_ids else "length"), output.error
        assert last not in request.stop_ids or len(earlier) >= request.min_tokens, "it stopped before min_tokens"
        room = min(request.max_tokens, self.settings.max_seq_len - len(request.prompt))
        assert len(output.token_ids) == room or (len(output.token_ids) < room and last in request.stop_ids)

    def _check_scores(self, scores, expected, token_id, sampling):
        assert len(scores.top) == sampling.logprobs
        for scored_id, score in [(token_id, scores.chosen), *scores.top]:
            assert abs(score - expected[scored_id]) < self.tolerance, f"{score} should be {expected[scored_id]}"
        for (_, score), best in zip(scores.top, expected.topk(len(scores.top)).values, strict=True):
            assert abs(score - best) < self.tolerance

    def _check_token(self, request, before, logits, token_id):
        """It must beat all that are surely within min-p, top-k and top-p, and not surely be outside them itself."""
        sampling, slack = request.sampling, 2 * self.tolerance
        scores = _adjusted(logits, sampling, before, before[len(request.prompt) :])
        if len(before) - len(request.prompt) < request.min_tokens:
            scores[list(request.stop_ids)] = -torch.inf
        rivals = torch.ones(len(scores), dtype=torch.bool)
        if sampling.temperature:
            lowest = _lowest_kept(scores, sampling, slack)
            assert scores[token_id] > lowest - slack, f"token {len(before)} is outside min-p, top-k or top-p"
            rivals = scores > _lowest_kept(scores, sampling, -slack) + slack
            keys = [(sampling.seed, sampling.choice, len(before) - 1)]
            scores = scores + sampling.temperature * keyed_noise(keys, len(scores))[0]
        best = scores.masked_fill(~rivals, -torch.inf).max(0)
        assert scores[token_id] > best.values - slack, f"token {len(before)} is {token_id}, not {best.indices}"


def _adjusted(logits, sampling, text, output):
    scores = logits.clone()
    for token_id, bias in sampling.logit_bias.items():
        scores[token_id] += bias
    for token_id in set(text):
        scores[token_id] *= sampling.repetition_penalty ** (-1 if scores[token_id] > 0 else 1)
    for token_id, times in Counter(output).items():
        scores[token_id] -= sampling.presence_penalty + times * sampling.frequency_penalty
    return scores


def _lowest_kept(scores, sampling, slack):
    """A positive slack errs towards keeping a token."""
    ranked, top_p = scores.sort(descending=True).values[: sampling.top_k or None], sampling.top_p + slack
    if sampling.min_p:
        ranked = ranked[ranked >= ranked[0] + min(sampling.temperature * math.log(sampling.min_p) - slack, 0)]
    mass = (ranked / sampling.temperature).softmax(0).cumsum(0)
    return ranked[-1] if sampling.top_p == 1 else ranked[min(int((mass < top_p).sum()), len(ranked) - 1)]
