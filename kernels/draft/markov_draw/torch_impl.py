"""This is the torch version of the draw with a Markov bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.draft.markov_draw import MarkovHead, draft_tokens
from kimi_launch.kernels.sampling import Noise
from kimi_launch.kernels.sampling.torch_impl import draw


def markov_draw(scores: Tensor, previous: Tensor, head: MarkovHead, noise: Noise | None, best: Tensor) -> None:
    if len(head.unembeddings):
        bias = F.linear(head.embeddings.index_select(0, draft_tokens(previous)), head.unembeddings)
        torch.maximum(best, draw(scores + bias, head.first_id, noise), out=best)
