"""This module makes the requests of a sweep."""

import secrets
from typing import Any

import numpy as np


class Workload:
    """A workload makes random prompts that follow from the seed.

    The first `id_bound` of them all begin with different tokens.
    """

    def __init__(self, *, input_tokens: int, output_tokens: int, id_bound: int, seed: int) -> None:
        self.input_tokens = input_tokens
        self.output_tokens = output_tokens
        self.id_bound = id_bound
        self.seed = seed
        self._first_tokens = np.random.default_rng(seed).permutation(id_bound)
        self._run = secrets.token_hex(8)

    def request(self, number: int) -> dict[str, Any]:
        prompt = np.random.default_rng([self.seed, 1, number]).integers(self.id_bound, size=self.input_tokens)
        prompt[0] = self._first_tokens[number % self.id_bound]
        return {
            "prompt": prompt.tolist(),
            "max_tokens": self.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,  # text cannot tell how many tokens a chunk holds
            "cache_salt": f"{self._run}-{number}",  # or a second sweep would find its prompts cached
        }
