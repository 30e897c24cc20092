"""The warm-up compiles every kernel variant before the first request, and then captures and checks the CUDA graphs."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import torch

from kimi_launch.kernels.registry.support import MIN_EXPERT_ROWS, MLA_PREFILL_ROWS
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.runner import cuda_graphs
from kimi_launch.workers.runner.cpu_graphs import TapeCapturer, replays_steps
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.spec.graph_sizes import prefill_graph_rows
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.settings import MAX_SPLIT_ROWS, EngineSettings
from kimi_launch.workers.startup.graph_check import check_graphs
from kimi_launch.workers.step import NewRequestData, Prefill, Replay, SchedulerOutput, Verify

logger = logging.getLogger(__name__)

_SAMPLINGS = (
    SamplingParams(temperature=1.0, top_p=0.9, min_p=0.1, logprobs=1),
    SamplingParams(temperature=1.0),
    SamplingParams(),
)


def warm_up(runner: ModelRunner) -> None:
    """Runs in the reserved slot and page. A CPU's kernels take every size, so it runs one step of each kind.

    After a `GraphError` the runner still works, with no graphs.
    """
    settings, parallel_state = runner.settings, runner.parallel_state
    device = parallel_state.device
    if device.type == "cuda":
        plans = warm_up_plans(settings)
    elif "triton" in settings.kernels.backends().values():  # the interpreter takes seconds a step
        plans = []
    else:
        plans = [_on_all_ranks(settings, plan) for plan in _smallest_plans(settings)]
    logger.info("warming up with %d steps", len(plans))
    for plan in plans:
        runner.execute_model(plan)
    parallel_state.pp_group.wait_for_sends()
    runner.steps = 0
    try:
        if capturer := cuda_graphs.capturer_for(device):
            _capture_graphs(runner, capturer)
            if settings.self_check:
                check_graphs(runner)
        elif replays_steps(runner.model.ctx):
            prepare_tapes(runner)
    except cuda_graphs.GraphError:
        for graph in runner.graphs():
            graph.discard()
        raise


def warm_up_plans(settings: EngineSettings) -> list[SchedulerOutput]:
    plans = [_on_all_ranks(settings, replace(plan, eager=True)) for plan in _plans_of_each_size(settings)]
    return [*plans, *_uneven_plans(settings)] if settings.parallel_config.dp_size > 1 else plans


def graph_plans(settings: EngineSettings) -> list[SchedulerOutput]:
    """Returns a step for each graph's bucket. Its page tables are wider than an eager step's."""
    decodes = [replace(_decodes(size, _SAMPLINGS[1]), eager=False) for size in settings.cuda_graph_batch_sizes]
    sizes = [min(rows, _most_verified_rows(settings)) for rows in settings.verify_graph_rows]
    mixed = [mixed_plan(settings, rows) for rows in prefill_graph_rows(settings)]
    return [*mixed, *decodes, *(SchedulerOutput(verifies=_runs(settings, rows)) for rows in sizes)]


def mixed_plan(settings: EngineSettings, tokens: int) -> SchedulerOutput:
    """Returns a step of about `tokens`: a decode, and a prefill that follows a prefix."""
    prefills = prefill_plan(settings, tokens - 1, settings.tokens_per_block).prefills if tokens > 1 else []
    return replace(_decodes(1, SamplingParams()), prefills=prefills, any_prefills=True, eager=False)


def prefill_plan(settings: EngineSettings, tokens: int, prefix_len: int = 0) -> SchedulerOutput:
    """Returns a step of about `tokens`, after as much of `prefix_len` as fits. A later chunk saves snapshots."""
    spans, length = _spans_of(settings, tokens)
    prefix_len = min(prefix_len, settings.max_seq_len - length)
    snapshots = ((length, RESERVED),) if prefix_len else ()
    return SchedulerOutput(prefills=[Prefill(RESERVED, prefix_len, [0] * length, True, [], snapshots)] * spans)


def _plans_of_each_size(settings: EngineSettings) -> Iterator[SchedulerOutput]:
    """Kernels choose their variants by a step's size, and never more finely than by doubling."""
    for tokens in sorted({*_doubling(settings.max_num_tokens), *_thresholds(settings)}):
        yield prefill_plan(settings, tokens)
        if (continued := prefill_plan(settings, tokens, prefix_len=MLA_PREFILL_ROWS)).prefills[0].prefix_len:
            yield continued
    for sequences in _doubling(min(settings.max_batch_size, settings.max_num_tokens)):
        for sampling in _SAMPLINGS:
            yield _decodes(sequences, sampling)
    if _longest_run(settings) > 1:
        for rows in _doubling(_most_verified_rows(settings)):
            yield SchedulerOutput(verifies=_runs(settings, rows), replays=[Replay(1, RESERVED, RESERVED)])


def _thresholds(settings: EngineSettings) -> list[int]:
    """Returns the sizes at which a step begins to run by token, to overflow its experts, and to use whole matrices."""
    by_token = settings.min_sequence_parallel_tokens
    sizes = [by_token - 1, by_token] if settings.is_sequence_parallel(by_token) else []
    sizes.append(MIN_EXPERT_ROWS // (settings.model.moe.num_experts_per_token * settings.parallel_config.dp_size) + 1)
    sizes.append(MAX_SPLIT_ROWS + 1)
    sizes.append(settings.max_expert_tokens // settings.parallel_config.dp_size)  # the experts' largest piece
    return [size for size in sizes if 0 < size < settings.max_num_tokens]


def _uneven_plans(settings: EngineSettings) -> Iterator[SchedulerOutput]:
    """Yields the sizes that arise only when the replicas' steps differ."""
    replicas = settings.parallel_config.dp_size
    for rows in _doubling(min(settings.max_batch_size * (1 + settings.max_draft_len), settings.max_num_tokens)):
        if rows > settings.max_batch_size:  # plain decodes, padded to another rank's verification
            yield replace(_decodes(1, SamplingParams()), num_tokens_across_dp=(rows,) * replicas)


def _spans_of(settings: EngineSettings, tokens: int) -> tuple[int, int]:
    """Returns how many equal prefills come nearest to that many tokens, and their length."""
    spans = min(-(-tokens // settings.max_seq_len), settings.max_batch_size)
    return spans, min(tokens // spans, settings.max_seq_len)


def _longest_run(settings: EngineSettings) -> int:
    return min(1 + settings.max_draft_len, settings.max_seq_len - 1)


def _most_verified_rows(settings: EngineSettings) -> int:
    return min(settings.max_batch_size * _longest_run(settings), settings.max_num_tokens)


def _runs(settings: EngineSettings, rows: int) -> list[Verify]:
    longest = _longest_run(settings)
    return [Verify(RESERVED, 1, [0] * min(longest, rows - first)) for first in range(0, rows, longest)]


def _smallest_plans(settings: EngineSettings) -> Iterator[SchedulerOutput]:
    yield SchedulerOutput(prefills=[Prefill(RESERVED, 0, [0], True, [])])
    yield _decodes(1, SamplingParams())
    if settings.max_draft_len and settings.max_num_tokens > 1:
        yield SchedulerOutput(verifies=[Verify(RESERVED, 0, [0, 0])])


def _decodes(sequences: int, sampling: SamplingParams) -> SchedulerOutput:
    """Returns decodes that run eagerly, as they would beside a prefill."""
    return SchedulerOutput(
        new_requests=[NewRequestData(RESERVED, sampling, [], [])],
        decode_slots=[RESERVED] * sequences,
        decode_positions=[0] * sequences,
        decode_token_ids=[0] * sequences,
        proposing=[RESERVED],
        eager=True,
    )


def _on_all_ranks(settings: EngineSettings, plan: SchedulerOutput) -> SchedulerOutput:
    plan.num_tokens_across_dp = (
        (plan.tokens,) * settings.parallel_config.dp_size if settings.parallel_config.dp_size > 1 else ()
    )
    return plan


def _doubling(largest: int) -> list[int]:
    return sorted({largest, *(2**power for power in range(largest.bit_length()))})


def prepare_tapes(runner: ModelRunner) -> None:
    """A step with prefills gains little from a tape. Tapes differ only in their sizes, so the smallest are checked."""
    capturer = TapeCapturer()
    for graph in runner.graphs():
        graph.capture(capturer)
    for bucket, graph in runner.dispatcher.graphs.items():
        if bucket.prefilling:
            graph.discard()
    if runner.settings.self_check:
        fewest = runner.settings.cuda_graph_batch_sizes[0]
        _record_tapes(runner, fewest)
        check_graphs(runner, most_sequences=fewest)


@torch.inference_mode()
def _record_tapes(runner: ModelRunner, sequences: int) -> None:
    """Records them on padding, so that the check replays them on other inputs."""
    for bucket, graph in runner.dispatcher.graphs.items():
        if graph.captured and bucket.sequences(runner.settings) <= sequences:
            graph.run()
    if runner.proposer:
        runner.proposer.graphs[sequences].run()


@torch.inference_mode()
def _capture_graphs(runner: ModelRunner, capturer: cuda_graphs.Capturer) -> None:
    """All ranks agree after each graph, as often as the stage with the most needs. Only the last has a drafter's."""
    every, cpu_group = runner.graphs(), runner.parallel_state.cpu_group
    (counts,) = cpu_group.gather_numbers(len(every))
    for number, graph in zip_longest(range(1, max(counts) + 1), every):
        fault = None
        try:
            if graph:
                logger.info("capturing graph %d of %d", number, len(every))
                graph.capture(capturer)
        except cuda_graphs.CaptureError as error:  # any other may have left peers in a collective, and ends the launch
            logger.exception("graph %d cannot be captured", number)
            fault = f"graph {number} of {len(every)} cannot be captured: {error}"
        cuda_graphs.raise_any_fault(cpu_group, fault)
