"""nano-k3 runs in BF16 with its DSpark drafter, an FP8 cache and the host tier. It must say what it was taught."""

from collections.abc import Iterator

import torch

from benchmarks.gpu.serve.processes import Finding
from benchmarks.gpu.serve.ranks import launch_policy, serve
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.orchestrator.chat.conversation import Conversation, Message
from kimi_launch.orchestrator.chat.k3.prompt import render_prompt, render_turn
from kimi_launch.orchestrator.chat.markup import Piece
from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from kimi_launch.workers.messages import Request
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.kv_cache import layer_cache_specs
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Worker
from training.data.facts import FACTS, Fact
from training.data.pieces import PieceEncoder
from training.shape import MODELS, SHIPPED

DRAFTER = MODELS / "nano-k3-dspark"
QUESTIONS = 4
CACHE_TOKENS = 1024


def nano_settings(device: torch.device) -> EngineSettings:
    return EngineSettings(
        model=read_config(SHIPPED),
        checkpoint=SHIPPED,
        parallel_config=ParallelConfig(1, 1),
        dtype="bfloat16",
        kernels=launch_policy(device),
        max_batch_size=QUESTIONS,
        max_num_tokens=128,
        max_seq_len=CACHE_TOKENS,
        tokens_per_block=16,
        kv_cache_max_tokens=CACHE_TOKENS,
        fp8_cache=True,
        host_cache_size=2**24,
        cuda_graph_batch_sizes=(1, QUESTIONS),
        max_draft_len=7,
        drafter=read_drafter_config(DRAFTER),
        drafter_checkpoint=DRAFTER,
        draft_backoff=False,  # it goes by the clock, and the other checks share the GPU
    )


def check_nano(device: torch.device) -> Iterator[Finding]:
    """Asks some questions, pushes their pages out to the host with a prompt that fills the cache, and asks again."""
    encoder = PieceEncoder(read_vocabulary(SHIPPED))
    taught = [[encoder.encode(part) for part in _dialogue(fact)] for fact in FACTS[:QUESTIONS]] * 2
    asked = [
        Request(id=number, prompt=prompt, max_tokens=len(answer), cache_salt=str(number % QUESTIONS))
        for number, (prompt, answer) in enumerate(taught)
    ]
    filler = Request(id=len(asked), prompt=[0] * (CACHE_TOKENS - 1), max_tokens=1)
    rank = Worker(nano_settings(device), 0, device)
    channel = yield from serve(rank, [asked[:QUESTIONS], [filler], asked[QUESTIONS:]])

    wrong = [number for number, (_, answer) in enumerate(taught) if channel.token_ids[number] != answer]
    for number in wrong:
        said = b"".join(map(encoder.vocabulary.bytes_of, channel.token_ids[number])).decode(errors="replace")
        when = "at first" if number < QUESTIONS else "from the host tier"
        yield Finding(f"{when}, it answered {FACTS[number % QUESTIONS].questions[0]!r} with {said!r}", "failed")
    yield Finding(f"{len(taught) - len(wrong)} of {len(taught)} answers are right to the token")

    load = channel.load
    yield _required(
        load.accepted_tokens > load.verifications,
        f"DSpark had {load.accepted_tokens} of {load.drafted_tokens} drafts accepted, in {load.verifications} runs",
    )
    yield _required(load.host_hit_tokens > 0, f"{load.host_hit_tokens} prompt tokens came back from the host tier")
    specs = layer_cache_specs(rank.settings)[: len(rank.settings.model.layer_types)]
    pages = [rank.kv_tensors.arrays[layer][0] for layer, spec in enumerate(specs) if spec.kind == "mla_attention"]
    in_fp8 = sum(each.dtype == FP8 and bool(each[1:].view(torch.uint8).any()) for each in pages)
    yield _required(in_fp8 == len(pages), f"{in_fp8} of {len(pages)} MLA layers hold rows in FP8")


def _dialogue(fact: Fact) -> tuple[list[Piece], list[Piece]]:
    """Returns the prompt, and the answer that the model was taught to give."""
    asked = Conversation(messages=[Message(role="user", content=[fact.questions[0]])], effort="max")
    answer = Message(role="assistant", reasoning=f"This is about {fact.topic}.", content=[fact.answer])
    return render_prompt(asked), render_turn(answer, thinking=True)


def _required(holds: bool, text: str) -> Finding:
    return Finding(text) if holds else Finding(f"{text}, which is too few", "failed")
