"""Greedy drafting is replayed over traces, with all BLOCK drafts verified in each step."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from training.batch import IGNORED, Example
from training.data.conversations import Dialogue
from training.data.examples import Encoder, render
from training.dspark.model import TrainableDSpark
from training.dspark.traces import Trace, trace_all
from training.model import TrainableK3


class Replay(NamedTuple):
    tokens: int  # without each answer's first, which comes from the prefill
    steps: int
    features: Tensor  # [drafts, features], of the drafts whose predecessors passed
    passed: Tensor  # [drafts]


def answer_traces(target: TrainableK3, encoder: Encoder, dialogues: Iterable[Dialogue]) -> list[Trace]:
    """Traces the last turns. Those that the target gets wrong are left out: their traces are not of its own text."""
    examples = []
    for dialogue in dialogues:
        prompt, answer = map(encoder.encode, render(dialogue))
        examples.append(Example(prompt + answer, [False] * len(prompt) + [True] * len(answer)))
    return [
        trace
        for trace in trace_all(target, examples)
        if torch.equal(trace.choices[trace.anchors - 1], trace.tokens[trace.anchors])
    ]


@torch.no_grad()
def replay(drafter: TrainableDSpark, answers: Iterable[Trace]) -> Replay:
    tokens, features, passed, steps = 0, [], [], 0
    for trace in answers:
        drafts = drafter.forward([trace], [trace.anchors])
        accepted = drafts.accepted
        judged = F.pad(accepted[:, :-1], (1, 0), value=True) & (drafts.wanted != IGNORED)
        at = 0
        while at < len(accepted):
            features.append(drafts.features[at, judged[at]])
            passed.append(accepted[at, judged[at]])
            at += int(accepted[at].sum()) + 1
            steps += 1
        tokens += len(accepted)
    return Replay(tokens, steps, torch.cat(features), torch.cat(passed))
