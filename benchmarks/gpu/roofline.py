"""A roofline is the least time that a card needs for some bytes and FLOPs, by its published or measured peaks."""

from typing import Any, NamedTuple

import torch

from benchmarks.gpu.costs import Cost
from kimi_launch.orchestrator.config.hardware import GPUS, Gpu
from kimi_launch.workers.startup.stopwatch import Stopwatch


class Peaks(NamedTuple):
    bytes_per_s: float
    flops_per_s: float  # dense BF16

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e12:.2f} TB/s and {self.flops_per_s / 1e12:.0f} TFLOP/s"

    def shares(self, cost: Cost, seconds: float) -> dict[str, float]:
        memory_s, compute_s = cost.bytes / self.bytes_per_s, cost.flops / self.flops_per_s
        return {"bandwidth": memory_s / seconds, "roofline": max(memory_s, compute_s) / seconds}


# A card is the GPU of the first of these that its name contains.
CARDS = {
    "H100 80GB HBM3": "h100",
    "NVIDIA H200 NVL": None,
    "NVIDIA H200": "h200",
    "GB200": "gb200",
    "B200": "b200",
    "GB300": "gb300",
    "B300": "b300",
    "RTX PRO 6000": "rtx-pro-6000",
}


def gpu_of(card_name: str) -> Gpu | None:
    return next((GPUS.get(gpu or "") for name, gpu in CARDS.items() if name in card_name), None)


class Roofline(NamedTuple):
    published: Peaks | None
    measured: Peaks

    def __str__(self) -> str:
        basis = f"published: {self.published}" if self.published else "measured, since this card is not in the table"
        return f"measured: {self.measured}; shares are of the {basis}"

    def as_json(self) -> dict[str, Any]:
        return {name: peaks and peaks._asdict() for name, peaks in self._asdict().items()}

    def judge(self, cost: Cost, seconds: float) -> dict[str, Any]:
        shares = {f"of_{name}": peaks and peaks.shares(cost, seconds) for name, peaks in self._asdict().items()}
        return {"seconds": seconds, **cost._asdict(), **shares}


def shares_of(judged: dict[str, Any]) -> dict[str, float]:
    return judged["of_published"] or judged["of_measured"]


def judged_text(judged: dict[str, Any]) -> str:
    shares = shares_of(judged)
    microseconds = judged["seconds"] * 1e6
    return f"{microseconds:9.1f} us {shares['bandwidth']:4.0%} of bandwidth {shares['roofline']:4.0%} of roofline"


def measure_roofline(card_name: str, stopwatch: Stopwatch) -> Roofline:
    """Times a large copy and a large product."""
    side = 8192 if stopwatch.device.type == "cuda" else 32
    source = torch.randn(8 * side, side, dtype=torch.bfloat16, device=stopwatch.device)
    target = torch.empty_like(source)
    copy_s = stopwatch.device_seconds(lambda: torch.neg(source, out=target))  # a kernel, where `copy_` is a memcpy
    product_s = stopwatch.device_seconds(lambda: torch.mm(source[:side], source[-side:].T, out=target[:side]))
    gpu = gpu_of(card_name)
    published = gpu and Peaks(gpu.bandwidth_tb_s * 1e12, gpu.bf16_tflop_s * 1e12)
    return Roofline(published, Peaks(2 * source.nbytes / copy_s, 2 * side**3 / product_s))
