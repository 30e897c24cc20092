"""This module builds a rank's models on weights that come from a checkpoint, from noise or from nowhere."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from kimi_launch.workers.holder.server import DRAFTER_WEIGHTS, WEIGHTS
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.model.loader.held_weights import HeldWeights
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.weights.drafter import stage_drafter_weights
from kimi_launch.workers.spec.weights.inventory import stage_weights
from kimi_launch.workers.spec.weights.tensors import Weight


class Models(NamedTuple):
    """These are a rank's stage of the target with its weights, and the drafter if it runs in that stage."""

    target: KimiModel
    weights: Weights
    dspark: DSpark | None


def build_models(
    ctx: ModelContext, fill: Callable[[Weights, Path | None], None], held: HeldWeights | None = None
) -> Models:
    """`fill` gets the target's weights and then any drafter's, each with its checkpoint. The latter may be empty."""
    settings, stage, parallel_state = ctx.settings, ctx.settings.stage, ctx.parallel_state

    def filled(name: str, inventory: Iterable[Weight], checkpoint: Path | None) -> Weights:
        device = torch.device("meta") if held else parallel_state.device
        weights = Weights.allocate(settings, parallel_state.rank, device, inventory)
        fill(weights := held.place(name, weights) if held else weights, checkpoint)
        return weights

    weights = filled(WEIGHTS, stage_weights(stage), settings.checkpoint)
    if stage.drafter is None:
        return Models(KimiModel(ctx, weights), weights, None)
    drafter_weights = filled(DRAFTER_WEIGHTS, stage_drafter_weights(stage), settings.drafter_checkpoint)
    target = KimiModel(ctx, weights, drafter_weights)
    return Models(target, weights, DSpark(target, stage.drafter, drafter_weights) if stage.is_last else None)
