"""Log-probabilities: worked out on the device, and read back once the step is done."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from kimi_launch.workers.engine.messages import Logprobs


class Scores(NamedTuple):
    chosen: Tensor  # [rows]
    top_values: Tensor  # [rows, alternatives]
    top_ids: Tensor

    def read(self, alternatives: Sequence[int]) -> list[Logprobs]:
        """With each row cut to its own number of alternatives."""
        rows = zip(self.chosen.tolist(), self.top_ids.tolist(), self.top_values.tolist(), alternatives, strict=True)
        return [Logprobs(chosen, list(zip(ids[:n], values[:n], strict=True))) for chosen, ids, values, n in rows]


def score(logits: Tensor, token_ids: Tensor, alternatives: int) -> Scores:
    logprobs = logits.log_softmax(dim=1)
    chosen = logprobs.gather(1, token_ids.clamp(min=0)[:, None]).squeeze(1)  # a failed row's id is negative
    return Scores(chosen, *logprobs.topk(min(alternatives, logits.shape[1])))
