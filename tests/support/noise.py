"""The sampling noise, from what it is keyed by."""

import numpy as np
import torch

from kimi_launch.kernels.sampling.noise import gumbel_noise, noise_keys, stream_of


def keyed_noise(keys, vocab):
    """A row for each (seed, choice, position)."""
    streams, positions = np.array([(stream_of(seed, choice), position) for seed, choice, position in keys]).T.copy()
    return gumbel_noise(torch.from_numpy(noise_keys(streams, positions)), range(vocab))
