"""A rank tells the controller about itself in these types."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal[
    "starting",
    "connecting",
    "checking",
    "loading",
    "profiling",
    "warming up",
    "idle",
    "prefill",
    "decode",
    "drafting",
    "transfer",
    "stopped",
]
SelfCheck = Literal["skipped", "passed", "remembered"]  # remembered: an earlier start passed it


@dataclass(frozen=True)
class GpuReading:
    """A reading gives a GPU's kind and its memory at one moment."""

    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True, kw_only=True)
class KernelFallback:
    """A fallback names something that failed at start-up, and what all ranks use in its place."""

    operator: str  # or `cuda_graphs`, `all_reduce` or `moe_dispatch`
    failed: str  # a backend, with its tiling if only that failed
    replacement: str
    reason: str
    cost: str  # a sentence on how much slower steps are

    def __str__(self) -> str:
        return f"{self.operator} falls back from {self.failed} to {self.replacement}: {self.reason}. {self.cost}"


@dataclass(frozen=True, kw_only=True)
class KernelChoice:
    """A choice names the kernel that takes one size class of an operator's calls, beside the times that decided."""

    operator: str
    verifying: bool  # the class is MLA decode's calls for runs of drafts
    min_tokens: int  # it reaches up to the next class
    backend: str
    microseconds: dict[str, float]  # a call, for each kernel that agreed with torch and that a graph can hold

    def __str__(self) -> str:
        calls = f"{self.operator}{' of drafts' * self.verifying}"
        times = ", ".join(f"{backend} {each:,.1f} us" for backend, each in self.microseconds.items())
        return f"{calls:<21}from {self.min_tokens:>5,} tokens: {self.backend:<11} ({times})"


@dataclass(frozen=True)
class TrialTransfer:
    """This is how a decode rank reads from a prefill instance, and how fast a trial was."""

    transport: str
    bytes_per_s: float


@dataclass(frozen=True, kw_only=True)
class ProfileStatus:
    """This is how far a rank has got with a profile."""

    ended: bool  # Its trace is saved, unless it took no step or has failed.
    steps: int = 0
    failure: str | None = None


@dataclass(frozen=True, kw_only=True)
class RankStatus:
    """A rank's status is what the controller polls, to show progress and to find a rank that is stuck."""

    phase: Phase = "starting"
    steps: int = 0
    collectives: int = 0  # how many it has entered, of those that all ranks of its stage take part in
    waiting: bool = False  # inside any collective, or waiting for another stage's plan, tensors or report
    awaited_stage: int | None = None  # on a leader that waits for a step: the first later stage that has not ended it
    memory_bytes: int = 0  # in use on its GPU, or resident on a CPU
    images_encoded: int = 0
    loaded_bytes: int = 0  # reaches `weights_bytes` as the load ends
    weights_bytes: int = 0  # as allocated
    mapped_weights: bool = False  # They came from its holder, and it loaded none.
    mapped_host_tier: bool = False  # Its host buffer is that of the rank before it.
    holder_fault: str | None = None  # why it does without its holder
    gpu: GpuReading | None = None  # taken after connecting, and again after the load
    cache_tokens: int = 0
    cache_bytes: int = 0
    kernels: dict[str, str] = field(default_factory=dict)
    kernel_choices: tuple[KernelChoice, ...] = ()  # the same on all ranks
    kernel_fallbacks: tuple[KernelFallback, ...] = ()  # the same on all ranks
    self_check: SelfCheck = "skipped"
    all_reduce: str = "none"  # what carries a step's small all-reduces; none: it has none
    moe_dispatch: str = "none"  # what takes a small step's tokens to the experts; none: a stage has one rank
    graphs: int = 0  # the CUDA graphs that it has captured
