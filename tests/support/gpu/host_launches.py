"""Counts what the host launches in a step whose graph has been captured. The step runs on `meta` tensors."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch

from kimi_launch.workers.runner.cuda_graphs import capture_in_pieces
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from tests.support.gpu.meta import meta_rank
from tests.support.gpu.step_trace import traced
from tests.support.gpu.triton_trace import recorded_launches


def host_launches(settings, plan):
    """Kernels, copies and collectives count one each, and so does the replay of a graph, or of a piece of one."""
    replay = Mock()
    with meta_rank(settings, PoolSizes(1)) as (runner, _, _):
        if bucket := runner.dispatcher.bucket(plan):
            with torch.inference_mode(), recorded_launches(keep=False):
                graph = runner.dispatcher.graphs[bucket]
                graph.capture(lambda work: capture_in_pieces(work, lambda: nullcontext(replay)))
        with traced() as trace:
            runner.start(plan)
    return trace.launches.total() + trace.collectives.total() + replay.call_count
