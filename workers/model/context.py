"""Every layer is built from its own weights and from the model context."""

from dataclasses import dataclass

from kimi_launch.kernels.suite import Kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(frozen=True)
class ModelContext:
    """The model context gives a layer the rank's settings, its process groups and its kernels."""

    settings: EngineSettings
    parallel_state: ParallelState
    kernels: Kernels

    @property
    def config(self) -> ModelConfig:
        return self.settings.model

    def splits_projections(self, rows: int) -> bool:
        return self.settings.splits_projections(rows, symmetric=self.parallel_state.attn_tp_group.symmetric is not None)
