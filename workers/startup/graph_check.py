"""Each CUDA graph is compared with an eager step, on inputs other than those that it was captured with."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.batching import Bucket
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.runner.cuda_graphs import Graph, Result, raise_any_fault
from kimi_launch.workers.runner.graph_dispatcher import GraphOutput
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor
from kimi_launch.workers.spec.memory.kv_cache import CacheKind
from kimi_launch.workers.step import NewRequestData, PageTableUpdate, Prefill, SchedulerOutput, Verify

SEQUENCES = 4
# The same kernels run, so the two should agree exactly. But NCCL may add in another order within a graph, and a
# router can make a different expert of that. A stale input or buffer gives about 1.
MOST_DIFFERENCE = 0.25
# Deeper than this, random weights can turn any change of rounding into another output.
MOST_RANDOM_LAYERS = 8
HIGH_TEMPERATURE = 1e4  # at which rounding cannot change a draft; the chances then show the model's part


@torch.inference_mode()
def check_graphs(runner: ModelRunner, most_sequences: float = math.inf) -> None:
    """Raises `GraphError`, on all ranks, if any rank's replay differs. It leaves out graphs for more sequences."""
    faults = [
        f"the {name} differs from an eager step by {difference:.0%}"
        for name, difference in _differences(runner, most_sequences)
        if not difference <= MOST_DIFFERENCE  # NaN too
    ]
    raise_any_fault(runner.parallel_state.cpu_group, faults[0] if faults else None)


def _differences(runner: ModelRunner, most_sequences: float) -> Iterator[tuple[str, float]]:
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

    def real_rows(plan: SchedulerOutput, num_rows: int, output: GraphOutput) -> Tensor:
        rows = np.delete(np.arange(num_rows), np.s_[plan.decodes : plan.decodes + num_rows - plan.tokens])
        if not stage.is_last and settings.is_sequence_parallel(num_rows):
            owners, rows = np.divmod(rows, settings.stream_rows(num_rows))
            rows = rows[owners == runner.parallel_state.attn_tp_group.rank]
        return output.hidden_states.index_select(-2, upload(rows, torch.int64, runner.parallel_state.device))

    def early_rows(_: GraphOutput) -> Tensor:
        """The second MLA layer's rows depend on every input, through the first one's attention."""
        layers = [layer for layer in stage.layers if settings.model.layer_types[layer] == "mla"][:2]
        own_pages = slice(1, 1 + used["mla_attention"])
        return torch.cat([runner.kv_tensors.arrays[layer][0][own_pages].float() for layer in layers])

    kinds = stage.layer_types
    chaotic = settings.checkpoint is None and len(kinds) > MOST_RANDOM_LAYERS and "mla" in kinds
    for slot in slots:
        runner.sampler.add_request(NewRequestData(slot, SamplingParams(temperature=1.0, seed=slot), [], []))
    for bucket in runner.dispatcher.graphs:
        if bucket.sequences(settings) > most_sequences:
            continue
        plan = _probe_plan(bucket, slots[: bucket.rows], longest - 1, settings.model.vocab_size)
        observe = early_rows if chaotic else partial(real_rows, plan, bucket.rows)
        with runner.dispatcher.prepared(plan, bucket) as graph:
            eager, replayed, output = _both_ways(graph, partial(reset, bucket.rows), observe)
        yield bucket.name, max(_difference(replayed, eager), _other_tokens(runner, plan, output))
    if drafter := runner.proposer:
        for size, draft_graph in drafter.graphs.items():
            if size > most_sequences:
                continue
            anchors = [Anchor(slot, 1) for slot in slots[:size]]
            *arrays, temperatures, keys = drafter.padded_arrays(anchors, size)
            arrays[0][: len(anchors), 0] = np.array(slots[:size]) % settings.model.vocab_size
            draft_graph.inputs.fill([*arrays, temperatures + HIGH_TEMPERATURE, keys])
            eager, replayed, _ = _both_ways(draft_graph, clear, _first_rows(len(anchors)))
            other_drafts = (replayed[:, 0] != eager[:, 0]).double().mean().item()
            yield f"drafter's graph of {size} sequences", _difference(replayed[:, 1], eager[:, 1]) + other_drafts


def _probe_plan(bucket: Bucket, slots: range, longest_run: int, vocab: int) -> SchedulerOutput:
    """In a prefill graph, the later half of the sequences prefill."""
    length, plan = min(longest_run, bucket.rows // len(slots)), SchedulerOutput()
    for index, slot in enumerate(slots):
        token_ids = [(slot + row) % vocab for row in range(length)]
        if bucket.prefilling and index >= len(slots) // 2:
            plan.prefills.append(Prefill(slot, 1, token_ids, True, []))
        elif bucket.verifying:
            plan.verifies.append(Verify(slot, 1, token_ids))
        else:
            plan.decode_slots.append(slot)
            plan.decode_positions.append(1)
            plan.decode_token_ids.append(token_ids[0])
    return plan


def _other_tokens(runner: ModelRunner, plan: SchedulerOutput, output: GraphOutput) -> float:
    """Returns 1 if the graph has drawn any other token than the LM head and the sampler do outside it, and else 0."""
    if output.drawn is None:
        return 0.0
    slots, positions = map(np.array, plan.sampled_rows())
    expected = runner.sampler.sample(runner.model.lm_head.logits(output.hidden_states)[: len(slots)], slots, positions)
    return float((output.drawn.token_ids[: len(slots)] != expected).double().max())


def _first_rows(count: int) -> Callable[[Tensor], Tensor]:
    return lambda output: output[:count].clone()


def _both_ways(
    graph: Graph[Result], clear: Callable[[], None], observe: Callable[[Result], Tensor]
) -> tuple[Tensor, Tensor, Result]:
    """Returns what is observed of an eager run and of a replay, and the replay's whole result."""
    clear()
    eager = observe(graph.run_eagerly())
    clear()
    result = graph.run()
    return eager, observe(result), result


def _difference(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))
