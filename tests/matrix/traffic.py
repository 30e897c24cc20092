"""Conversations that share openings, come back for more, and sample in every way."""

import random
from dataclasses import replace
from itertools import count

from kimi_launch.workers.messages import SamplingParams
from tests.support.images import PAD, noise, with_images

TEXT_IDS = range(250)  # below every special token


class Traffic:
    def __init__(self, chance, settings, *, most_new_tokens):
        self.chance, self.settings, self.most_new_tokens = chance, settings, most_new_tokens
        self.longest_prompt = min(settings.max_prompt_tokens, settings.max_seq_len - 1)
        self._ids = count()
        self._openings = [self._prompt(self.longest_prompt * 2 // 3) for _ in range(2)]

    def wave(self, size, answered):
        """`answered`: earlier requests with their outputs, for the new ones to repeat or continue."""
        return [self._request(self._conversation(answered)) for _ in range(size)]

    def turn(self, last=None):
        """The next of a conversation that starts short, and so has room to resume from inside its own answers."""
        if last is None:
            asked = self._prompt(self.longest_prompt // 4)
        else:
            asked = replace(last[0], prompt=(last[0].prompt + last[1].token_ids + self._text(3))[: self.longest_prompt])
        request, longest = self._request(asked), min(self.most_new_tokens, self.settings.max_seq_len // 3)
        sampling = replace(request.sampling, logprobs=0)
        return replace(request, sampling=sampling, max_tokens=longest, stop_ids=frozenset(), score_prompt=False)

    def _conversation(self, answered):
        """A request of which only the prompt, its images and its salt matter."""
        kind, room = self.chance.random(), self.longest_prompt
        if answered and kind < 0.6:
            earlier, output = self.chance.choice(answered)
            added = output.token_ids + self._text(4) if kind < 0.45 else []
        elif kind < 0.85:
            earlier, added = self.chance.choice(self._openings), self._text(room // 4)
        else:
            return self._prompt(self.chance.choice([1, 3, room]))
        return replace(earlier, prompt=(earlier.prompt + added)[:room])

    def _prompt(self, most):
        chance, pictures = self.chance, []
        if self.settings.model.vision and most > 16:
            pictures = [noise(chance.randrange(2), chance.randint(1, 3), 2) for _ in range(chance.choice([0, 1, 2]))]
        room = most - 7 * len(pictures)
        token_ids = self._text(room, least=min(most // 4, room))
        for _ in pictures:
            token_ids.insert(chance.randint(0, len(token_ids)), PAD)
        return with_images(0, token_ids or [7], pictures, cache_salt=chance.choice([None, None, None, "salt"]))

    def _text(self, most, least=0):
        return self.chance.choices(TEXT_IDS, k=self.chance.randint(least, most))

    def _request(self, conversation):
        chance = self.chance
        # A few favoured tokens make text that repeats, and great heat leaves the choice to the noise. Either way
        # a drafter is often right, even with random weights.
        favoured = chance.sample(TEXT_IDS, chance.randint(1, 3)) if chance.random() < 0.5 else []
        fields = {
            "temperature": chance.choice([0.0, 0.0, 0.8, 60.0]),
            "seed": chance.getrandbits(64),
            "choice": chance.randrange(3),
            "logit_bias": dict.fromkeys(favoured, 40.0),
            "logprobs": chance.choice([0, 0, 2, None]),
        }
        rare = {"top_k": 5, "top_p": 0.7, "presence_penalty": 0.6, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
        sampling = SamplingParams(**fields | {name: value for name, value in rare.items() if chance.random() < 0.12})
        request = replace(
            conversation,
            id=next(self._ids),
            max_tokens=chance.randint(1, self.most_new_tokens),
            sampling=sampling,
            stop_ids=frozenset(favoured[2:]),
            score_prompt=sampling.logprobs is not None and chance.random() < 0.1,
        )
        return _with_minimums(request)


def _with_minimums(request):
    """These are drawn from the request's own seed, and take nothing from the trial's."""
    chance = random.Random(request.sampling.seed)
    sampling = replace(request.sampling, min_p=chance.choice([0.0, 0.0, 0.3, 0.98]))  # the last tells at great heat
    return replace(request, sampling=sampling, min_tokens=chance.choice([0, chance.randint(1, request.max_tokens)]))
