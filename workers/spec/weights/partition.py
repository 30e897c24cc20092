"""By default the layers are shared out so that the fullest pipeline stage holds the fewest bytes of weights."""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise

from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.stage import Stage
from kimi_launch.workers.spec.weights.drafter import stage_drafter_weights
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes


def balanced_partition(settings: EngineSettings) -> tuple[int, ...]:
    """Returns the number of layers in each stage. With more stages than layers, the last ones are empty."""
    num_layers, num_stages = len(settings.model.layer_types), settings.parallel_config.pp_size
    if num_stages >= num_layers:
        return (1,) * num_layers + (0,) * (num_stages - num_layers)
    sums = list(accumulate(_layer_bytes(settings), initial=0))

    def boundaries(most_bytes: int) -> list[int]:
        """Each stage takes what fits, but one layer at least, and leaves one for each later stage."""
        ends = [0]
        for later in reversed(range(num_stages)):
            fitting = bisect_right(sums, sums[ends[-1]] + most_bytes) - 1
            ends.append(min(max(fitting, ends[-1] + 1), num_layers - later))
        return ends

    least = bisect_left(range(sums[-1] + 1), num_layers, key=lambda most_bytes: boundaries(most_bytes)[-1])
    return tuple(stop - start for start, stop in pairwise(boundaries(least)))


def _layer_bytes(settings: EngineSettings) -> list[int]:
    """Returns a rank's bytes for each layer. The first and the last count what goes with them, such as the drafter."""
    model, parallel_config, dtype = settings.model, settings.parallel_config, settings.dtype
    stages = [Stage(model, range(layer, layer + 1), settings.drafter) for layer in range(len(model.layer_types))]
    kinds = [(model.layer_kind(stage.layers.start), stage.is_first, stage.is_last) for stage in stages]
    by_kind = {
        kind: rank_weights_bytes(model, parallel_config, dtype, settings.fp8_weights, stage)
        for kind, stage in dict(zip(kinds, stages, strict=True)).items()
    }
    sizes = [by_kind[kind] for kind in kinds]
    sizes[-1] += sum(weight.held_bytes(parallel_config, dtype) for weight in stage_drafter_weights(stages[-1]))
    return sizes
