"""Each CUDA graph is compared with an eager step, on inputs other than those that it was captured with."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kimi_launch.workers.batching import Bucket
from kimi_launch.workers.runner.cuda_graphs import Graph, raise_any_fault
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor
from kimi_launch.workers.spec.memory.kv_cache import CacheKind
from kimi_launch.workers.step import PageTableUpdate, SchedulerOutput, Verify

SEQUENCES = 4
# The same kernels run, so the two should agree exactly. But NCCL may add in another order within a graph, and a
# router can make a different expert of that. A stale input or buffer gives about 1.
MOST_DIFFERENCE = 0.25
# Deeper than this, random weights can turn any change of rounding into another output.
MOST_RANDOM_LAYERS = 8
HIGH_TEMPERATURE = 1e4  # at which rounding cannot change a draft; the chances then show the model's part


@torch.inference_mode()
def check_graphs(runner: ModelRunner) -> None:
    """Raises `GraphError`, on all ranks, if any rank's replay differs."""
    faults = [
        f"the {name} differs from an eager step by {difference:.0%}"
        for name, difference in _differences(runner)
        if not difference <= MOST_DIFFERENCE  # NaN too
    ]
    raise_any_fault(runner.parallel_state.cpu_group, faults[0] if faults else None)


def _differences(runner: ModelRunner) -> Iterator[tuple[str, float]]:
    """Runs each graph in the first slots and pages, which no request holds yet."""
    settings, stage = runner.settings, runner.settings.stage
    longest = min(2 + settings.max_draft_len, settings.max_seq_len)
    each, dcp_size = settings.pages_for(longest), settings.parallel_config.dcp_size
    count = min(SEQUENCES, settings.max_batch_size, runner.kv_tensors.sizes.pages * dcp_size // each)
    slots, pages = range(1, count + 1), range(dcp_size, dcp_size + count * each)
    updates = [PageTableUpdate(slot, 0, list(pages[(slot - 1) * each : slot * each])) for slot in slots]
    runner.page_tables.update(updates)

    used: dict[CacheKind, int] = {"mamba": count, "mla_attention": pages[-1] // dcp_size}

    def clear() -> None:
        for kind, units in used.items():
            for array in runner.kv_tensors.byte_views(kind):
                array[: 1 + units] = 0

    def reset(num_rows: int) -> None:
        """A later stage's graph reads what the stage before has sent, and overwrites it."""
        clear()
        received = runner.model.stage_input(num_rows)
        received.copy_(torch.arange(received.numel(), device=received.device).sin().view_as(received))

    def real_rows(num_rows: int, num_real: int, output: Tensor) -> Tensor:
        if not stage.is_last and settings.is_sequence_parallel(num_rows):
            num_real = max(num_real - runner.parallel_state.attn_tp_group.rank * settings.stream_rows(num_rows), 0)
        return output[..., :num_real, :].clone()

    def early_rows(_: Tensor) -> Tensor:
        """The second MLA layer's rows depend on every input, through the first one's attention."""
        layers = [layer for layer in stage.layers if settings.model.layer_types[layer] == "mla"][:2]
        own_pages = slice(1, 1 + used["mla_attention"])
        return torch.cat([runner.kv_tensors.arrays[layer][0][own_pages].float() for layer in layers])

    kinds = stage.layer_types
    chaotic = settings.checkpoint is None and len(kinds) > MOST_RANDOM_LAYERS and "mla" in kinds
    for bucket, graph in runner.dispatcher.graphs.items():
        plan = _probe_plan(bucket, slots[: bucket.rows], longest - 1, settings.model.vocab_size)
        arrays = runner.batch_builder.padded_arrays(plan, bucket)
        observe = early_rows if chaotic else partial(real_rows, bucket.rows, plan.tokens)
        eager, replayed = _both_ways(graph, arrays, partial(reset, bucket.rows), observe)
        kind = "verification" if bucket.verifying else "decode"
        yield f"{kind} graph of {bucket.rows} rows", _difference(replayed, eager)
    if drafter := runner.proposer:
        for size, graph in drafter.graphs.items():
            anchors = [Anchor(slot, 1) for slot in slots[:size]]
            *arrays, temperatures, keys = drafter.padded_arrays(anchors, size)
            arrays[0][: len(anchors), 0] = np.array(slots[:size]) % settings.model.vocab_size
            arrays += [temperatures + HIGH_TEMPERATURE, keys]
            eager, replayed = _both_ways(graph, arrays, clear, _first_rows(len(anchors)))
            other_drafts = (replayed[:, 0] != eager[:, 0]).double().mean().item()
            yield f"drafter's graph of {size} sequences", _difference(replayed[:, 1], eager[:, 1]) + other_drafts


def _probe_plan(bucket: Bucket, slots: range, longest_run: int, vocab: int) -> SchedulerOutput:
    if not bucket.verifying:
        token_ids = [slot % vocab for slot in slots]
        return SchedulerOutput(decode_slots=list(slots), decode_positions=[1] * len(slots), decode_token_ids=token_ids)
    length = min(longest_run, bucket.rows // len(slots))
    return SchedulerOutput(
        verifies=[Verify(slot, 1, [(slot + row) % vocab for row in range(length)]) for slot in slots]
    )


def _first_rows(count: int) -> Callable[[Tensor], Tensor]:
    return lambda output: output[:count].clone()


def _both_ways(
    graph: Graph, arrays: Sequence[np.ndarray], clear: Callable[[], None], observe: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    graph.inputs.fill(arrays)
    results = []
    for run in (graph.run_eagerly, graph.run):
        clear()
        results.append(observe(run()))
    return results


def _difference(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))
