"""A real rank is taken from its start to its stop, with a script of requests in the controller's place."""

import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict

import torch
import torch.distributed as dist

from benchmarks.gpu.results import summary
from benchmarks.gpu.serve.processes import Finding, Skipped
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.messages import EngineCoreInput, EngineCoreOutputs, Request, SchedulerStats
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.worker import Worker

LOOPBACK = "127.0.0.1"
# Two ranks that claim different hosts talk over sockets, and NCCL does not see that they share a GPU.
_OVER_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",  # which puts the reason for a refusal in the log
}


class ScriptedChannel:
    """The script hands over the next wave of requests whenever all ranks are idle, and a stop after the last."""

    def __init__(self, waves: Sequence[list[Request]]) -> None:
        self._commands = iter([*(EngineCoreInput(new_requests=wave) for wave in waves), EngineCoreInput(stop=True)])
        self.token_ids: dict[int, list[int]] = defaultdict(list)  # by request id, like the next
        self.logprobs: dict[int, list[float]] = defaultdict(list)
        self.load = SchedulerStats()

    def receive(self, *, wait: bool) -> list[EngineCoreInput]:
        return [next(self._commands)] if wait else []

    def send(self, report: EngineCoreOutputs) -> None:
        self.load = report.scheduler_stats
        for output in report.outputs:
            self.token_ids[output.request_id] += output.token_ids
            self.logprobs[output.request_id] += [scores.chosen for scores in output.logprobs or ()]


def launch_policy(device: torch.device) -> KernelPolicy:
    """Returns a launch's default, under which a faulty kernel falls back and the check can go on."""
    return KernelPolicy(capability=torch.cuda.get_device_capability(device) if device.type == "cuda" else None)


def connected_rank(settings: EngineSettings, index: int, device: torch.device, port: int) -> Worker:
    """Raises `Skipped` if NCCL will not join two ranks on one GPU."""
    os.environ.update(_OVER_LOOPBACK, NCCL_HOSTID=f"kimi-launch-rank-{index}")
    rank = Worker(settings, index, device)  # with no kernel cache, in which a self-check might be remembered
    try:
        rank.connect(LOOPBACK, port)
    except dist.DistBackendError as error:
        if "NCCL" not in str(error):
            raise
        raise Skipped(f"NCCL refuses two ranks on one GPU: {summary(error)}") from error
    return rank


def start(rank: Worker) -> Iterator[Finding]:
    """Loads and warms up. A fallback fails the check, but the rank goes on to give its answers."""
    rank.load()
    yield Finding("loaded")
    rank.allocate()
    status = rank.status()
    fallbacks = [asdict(fallback) for fallback in status.kernel_fallbacks]
    backends = " and ".join(sorted(set(status.kernels.values())))
    yield Finding(
        f"ready on {backends} kernels, with {status.graphs} graphs; self-check {status.self_check}",
        figures={"kernels": status.kernels, "graphs": status.graphs, "kernel_fallbacks": fallbacks},
    )
    yield from (Finding(str(fallback), "failed") for fallback in status.kernel_fallbacks)
    tuned = "torch" not in status.kernels.values() and status.graphs > 0 and status.self_check == "passed"
    if rank.parallel_state.device.type == "cuda" and not tuned:
        yield Finding("a GPU should have graphs, a passed self-check and none of torch's kernels", "failed")


def serve(rank: Worker, waves: Sequence[list[Request]]) -> Generator[Finding, None, ScriptedChannel]:
    """Starts the rank and serves the waves. A rank that follows another returns an empty channel."""
    yield from start(rank)
    channel = ScriptedChannel(waves)
    rank.serve(channel if rank.settings.parallel_config.is_leader(rank.parallel_state.rank) else None)
    return channel
