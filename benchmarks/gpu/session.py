"""A session holds what the stages share."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from benchmarks.gpu.calls import Call
from benchmarks.gpu.results import Results
from benchmarks.gpu.roofline import Roofline, measure_roofline
from benchmarks.gpu.workload import DEPLOYMENTS, Step, Workload
from kimi_launch.kernels.registry.candidate import BLACKWELL
from kimi_launch.kernels.registry.tuning_file import Config, TuningKey, read_tuning
from kimi_launch.kernels.suite import Kernels
from kimi_launch.workers.startup.stopwatch import Stopwatch


@dataclass(frozen=True)
class Session:
    device: torch.device
    kernels: Kernels  # Triton's
    results: Results
    deployments: Sequence[str]
    operators: Sequence[str]
    stopwatch: Stopwatch
    roofline: Roofline

    @classmethod
    def start(
        cls,
        device: torch.device,
        kernels: Kernels,
        results: Results,
        deployments: Sequence[str],
        operators: Sequence[str],
    ) -> "Session":
        stopwatch = Stopwatch(device)
        roofline = measure_roofline(results.card.name, stopwatch)
        results.document["roofline"] = roofline.as_json()
        results.save()
        print(f"{results.card}\n{roofline}", flush=True)
        return cls(device, kernels, results, deployments, operators, stopwatch, roofline)

    @property
    def rehearsing(self) -> bool:
        return self.device.type == "cpu"

    def saved_tuning(self) -> Mapping[TuningKey, Config]:
        file = self.results.tuning_file
        return tuning.configs if file.exists() and (tuning := read_tuning(file)).card == self.results.card else {}

    def workloads(self, *, drafting: bool) -> Iterator[Workload]:
        """One at a time, since each takes gigabytes."""
        for deployment in self.deployments:
            self.results.seconds_left()
            takes_mxfp8 = self.rehearsing or self.results.card.capability in BLACKWELL
            if DEPLOYMENTS[deployment].fp8_activations and not takes_mxfp8:
                print(f"skipping {deployment}, which needs sm_100 or sm_103", flush=True)
                continue
            print(f"building a rank of {deployment}", flush=True)
            workload = Workload(deployment, self.device, drafting=drafting)
            yield workload
            workload.close()
            gc.collect()

    def calls(self) -> Iterator[tuple[str, Step, Call]]:
        """Yields the chosen operators' distinct calls in each deployment's steps."""
        for workload in self.workloads(drafting=True):
            for step in workload.steps():
                self.results.seconds_left()
                for call in workload.distinct_calls(step):
                    if call.operator in self.operators:
                        yield workload.deployment, step, call
