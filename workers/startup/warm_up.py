"""Before the first request: meet every kernel variant, record the graphs, and check them."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from kimi_launch.workers.messages import Sampling
from kimi_launch.workers.runner import cuda_graphs
from kimi_launch.workers.runner.model_runner import Runner
from kimi_launch.workers.spec.errors import error_summary
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.graph_check import check_graphs
from kimi_launch.workers.step import Admission, Prefill, StepPlan, Verify

logger = logging.getLogger(__name__)

_SAMPLINGS = (Sampling(temperature=1.0, top_p=0.9, logprobs=1), Sampling(temperature=1.0), Sampling())


def warm_up(runner: Runner) -> None:
    """Runs in the reserved slot and page. A CPU compiles nothing, and only shows that each kind of step runs.

    After a `GraphError` the runner still works, with no graphs.
    """
    settings, mesh = runner.model.rig.settings, runner.model.rig.mesh
    device = mesh.device
    if device.type == "cuda":
        plans = warm_up_plans(settings, mesh.rank)
    elif "triton" in settings.kernels.backends().values():  # the interpreter takes seconds a step
        plans = []
    else:
        plans = [_on_all_ranks(settings, plan) for plan in _smallest_plans(settings)]
    logger.info("warming up with %d steps", len(plans))
    for plan in plans:
        runner.run(plan)
    runner.steps = 0
    if recorder := cuda_graphs.recorder_for(device):
        try:
            _record(runner, recorder)
            if settings.self_check:
                check_graphs(runner)
        except cuda_graphs.GraphError:
            for graph in runner.graphs():
                graph.discard()
            raise


def warm_up_plans(settings: EngineSettings, rank: int = 0) -> list[StepPlan]:
    plans = [_on_all_ranks(settings, plan) for plan in _plans_of_each_size(settings)]
    return [*plans, *_uneven_plans(settings, rank)] if settings.layout.replicas > 1 else plans


def graph_plans(settings: EngineSettings) -> list[StepPlan]:
    """Returns a step for each graph's bucket. Its page tables are wider than an eager step's."""
    decodes = [replace(_decodes(size, Sampling()), any_prefills=False) for size in settings.graph_batch_sizes]
    sizes = [min(rows, _most_verified_rows(settings)) for rows in settings.verify_graph_rows]
    return [*decodes, *(StepPlan(verifies=_runs(settings, rows)) for rows in sizes)]


def prefill_plan(settings: EngineSettings, tokens: int, past: int = 0) -> StepPlan:
    """Returns a step of about that many tokens, after as much of `past` as fits. With a past, it saves KDA states."""
    spans, length = _spans_of(settings, tokens)
    past = min(past, settings.max_seq_len - length)
    checkpoints = ((length, RESERVED),) if past else ()
    return StepPlan(prefills=[Prefill(RESERVED, past, [0] * length, True, [], checkpoints)] * spans)


def _plans_of_each_size(settings: EngineSettings) -> Iterator[StepPlan]:
    """Kernels choose their variants by a step's size, and never more finely than by doubling."""
    for tokens in _doubling(settings.max_num_tokens):
        yield prefill_plan(settings, tokens)
        if (continued := prefill_plan(settings, tokens, past=MLA_PREFILL_ROWS)).prefills[0].past:
            yield continued
    for sequences in _doubling(min(settings.max_batch_size, settings.max_num_tokens)):
        for sampling in _SAMPLINGS:
            yield _decodes(sequences, sampling)
    if _longest_run(settings) > 1:
        for rows in _doubling(_most_verified_rows(settings)):
            yield StepPlan(verifies=_runs(settings, rows), any_prefills=True)


def _uneven_plans(settings: EngineSettings, rank: int) -> Iterator[StepPlan]:
    """Under DEP, the sizes that arise only when the ranks' steps differ."""
    ranks, longest_step = settings.layout.ranks, settings.max_batch_size * settings.max_seq_len
    piece = max(1, settings.max_expert_tokens // ranks)
    for left_over in _doubling(ranks - 1):  # for the experts' last piece, which has one rank's tokens alone
        if (tokens := piece + left_over) <= min(settings.max_num_tokens, longest_step):
            spans, length = _spans_of(settings, tokens if rank == 0 else 1)
            prefills = [Prefill(RESERVED, 0, [0] * length, True, [])] * spans
            yield StepPlan(prefills=prefills, rank_tokens=(tokens, *[1] * (ranks - 1)))
    for rows in _doubling(min(settings.max_batch_size * (1 + settings.draft_tokens), settings.max_num_tokens)):
        if rows > settings.max_batch_size:  # plain decodes, padded to another rank's verification
            yield replace(_decodes(1, Sampling()), rank_tokens=(rows,) * ranks)


def _spans_of(settings: EngineSettings, tokens: int) -> tuple[int, int]:
    """How many equal prefills come nearest to that many tokens, and their length."""
    spans = min(-(-tokens // settings.max_seq_len), settings.max_batch_size)
    return spans, min(tokens // spans, settings.max_seq_len)


def _longest_run(settings: EngineSettings) -> int:
    return min(1 + settings.draft_tokens, settings.max_seq_len - 1)


def _most_verified_rows(settings: EngineSettings) -> int:
    return min(settings.max_batch_size * _longest_run(settings), settings.max_num_tokens)


def _runs(settings: EngineSettings, rows: int) -> list[Verify]:
    longest = _longest_run(settings)
    return [Verify(RESERVED, 1, [0] * min(longest, rows - first)) for first in range(0, rows, longest)]


def _smallest_plans(settings: EngineSettings) -> Iterator[StepPlan]:
    yield StepPlan(prefills=[Prefill(RESERVED, 0, [0], True, [])])
    yield _decodes(1, Sampling())
    if settings.draft_tokens and settings.max_num_tokens > 1:
        yield StepPlan(verifies=[Verify(RESERVED, 0, [0, 0])])


def _decodes(sequences: int, sampling: Sampling) -> StepPlan:
    """Eager, as they would be beside a prefill."""
    return StepPlan(
        admissions=[Admission(RESERVED, sampling, [], [])],
        decode_slots=[RESERVED] * sequences,
        decode_positions=[0] * sequences,
        decode_token_ids=[0] * sequences,
        proposing=[RESERVED],
        any_prefills=True,
    )


def _on_all_ranks(settings: EngineSettings, plan: StepPlan) -> StepPlan:
    plan.rank_tokens = (plan.tokens,) * settings.layout.ranks if settings.layout.replicas > 1 else ()
    return plan


def _doubling(largest: int) -> list[int]:
    return sorted({largest, *(2**power for power in range(largest.bit_length()))})


@torch.inference_mode()
def _record(runner: Runner, recorder: cuda_graphs.Recorder) -> None:
    every = runner.graphs()
    for number, graph in enumerate(every, 1):
        logger.info("recording graph %d of %d", number, len(every))
        fault = None
        try:
            graph.record(recorder)
        except Exception as error:  # of whatever kind, or the other ranks would wait for this one in the next graph
            logger.exception("graph %d cannot be recorded", number)
            fault = f"graph {number} of {len(every)} cannot be recorded: {error_summary(error)}"
        cuda_graphs.raise_any_fault(runner.model.rig.mesh.host, fault)
