"""This module checks that the two servers compute the same model, without which a race would mean nothing."""

import random
import statistics
import sys
from collections.abc import Iterable

from common.model_181m import Workload
from races.servers import Server

# Where rounding changes a choice of experts, a random model's log-probabilities move by tenths, even between our own
# BF16 and FP32. The check therefore takes many short prompts, and judges the closest tenth. Those differ by hundredths,
# and by over 0.3 if llama.cpp is made to use a quarter fewer experts.
TOLERANCE = 0.1

_PROMPTS = Workload("agreement", batch=40, prompt_tokens=4, new_tokens=1)
_COMPARED = 5  # of our likeliest first tokens
_LISTED = 100  # of llama.cpp's


def check(ours: Server, theirs: Iterable[Server]) -> str:
    """Exits unless the servers agree, and returns how closely they do."""
    gap = max(logprob_gap(ours, each) for each in theirs)
    if gap > TOLERANCE:
        sys.exit(
            f"The servers' log-probabilities differ by {gap:.2f}, over the {TOLERANCE} that rounding explains, so they "
            "do not compute the same model. Delete the kept models, and try without --llama-options."
        )
    return f"in the closest tenth of the prompts, the servers' first log-probabilities differ by up to {gap:.3f}"


def logprob_gap(ours: Server, theirs: Server) -> float:
    """Returns the first decile, over the prompts, of the mean difference in the likeliest tokens' log-probabilities."""
    gaps = []
    with ours.client() as our_client, theirs.client() as their_client:
        for prompt in _PROMPTS.prompts(random.Random(0)):
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
            reply = our_client.post("/v1/completions", body | {"logprobs": _COMPARED})
            row = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            our_logprobs = {int(text.removeprefix("token_id:")): logprob for text, logprob in row.items()}
            reply = their_client.post("/completion", body | {"n_probs": _LISTED})
            listed = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
            least = min(listed.values())
            gaps.append(statistics.mean(abs(each - listed.get(token, least)) for token, each in our_logprobs.items()))
    return statistics.quantiles(gaps, n=10)[0]
