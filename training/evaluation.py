"""The engine answers held-out dialogues in this process."""

import random
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from kimi_launch.workers.messages import Request
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Worker
from training.data.conversations import Dialogue, generate
from training.data.examples import Encoder, render


class Precision(NamedTuple):
    dtype: Literal["float32", "bfloat16"]
    fp8_cache: bool = False
    fp8_weights: bool = False
    fp8_activations: bool = False


PRECISIONS = {
    "FP32": Precision("float32"),
    "BF16": Precision("bfloat16"),
    "BF16, FP8 cache": Precision("bfloat16", fp8_cache=True),
    "BF16, FP8 weights": Precision("bfloat16", fp8_weights=True),
    "BF16, FP8 activations": Precision("bfloat16", fp8_activations=True),
}


def held_out(task: str, count: int) -> list[Dialogue]:
    """Returns other dialogues than those of the training's progress reports."""
    rng = random.Random(f"evaluation {task}")
    return [generate(rng, held_out=True, task=task) for _ in range(count)]


class Examiner:
    def __init__(self, folder: Path, precision: str) -> None:
        settings = EngineSettings(
            model=read_config(folder),
            checkpoint=folder,
            parallel_config=ParallelConfig(1, 1),
            **PRECISIONS[precision]._asdict(),
            max_batch_size=64,
            max_num_tokens=2048,
            max_seq_len=2048,
            kv_cache_max_tokens=65536,
        )
        rank = Worker(settings, 0, torch.device("cpu"))
        rank.load()
        rank.allocate()
        self._engine = rank.engine()
        self._encoder = Encoder(read_vocabulary(folder))

    def mistakes(self, dialogues: list[Dialogue]) -> list[tuple[str, str]]:
        """Finds the wanted and the given turn wherever any token differs: reasoning and markup count."""
        prompts, wanted = (
            [self._encoder.encode(part) for part in parts] for parts in zip(*map(render, dialogues), strict=True)
        )
        stop_ids = frozenset({self._encoder.end_of_message})
        for index, prompt in enumerate(prompts):
            self._engine.scheduler.add_request(
                Request(id=index, prompt=prompt, max_tokens=len(wanted[index]), stop_ids=stop_ids)
            )
        given: list[list[int]] = [[] for _ in dialogues]
        while self._engine.scheduler.has_requests:
            for output in self._engine.step():
                given[output.request_id] += output.token_ids
        return [
            (self._spell(right), self._spell(said)) for right, said in zip(wanted, given, strict=True) if right != said
        ]

    def _spell(self, tokens: list[int]) -> str:
        return b"".join(map(self._encoder.vocabulary.bytes_of, tokens)).decode(errors="replace")
