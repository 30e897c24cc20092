"""Whole steps of a rank with a layer of each kind are timed from the plan to the tokens, eager and in a graph.

No collective runs. Under DEP the absent peers send this rank's own tokens, so fewer experts work than in service;
the roofline counts only those that do.
"""

from functools import partial

from benchmarks.gpu.costs import Cost, call_cost, tensor_bytes
from benchmarks.gpu.results import Row
from benchmarks.gpu.roofline import judged_text
from benchmarks.gpu.session import Session
from benchmarks.gpu.workload import Step, Workload
from kimi_launch.kernels.registry.operators import SPARSE_OPERATORS
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.workers.model.weights import torch_dtype

# These read a part of something large, which depends on the step.
SPARSE_READERS = {"kda_prefill", "kda_decode", "mla_prefill", "mla_decode", "experts", *SPARSE_OPERATORS}


def time_layers(session: Session) -> None:
    with trying(session.saved_tuning()):
        for workload in session.workloads(drafting=False):
            for eager in (True, False):
                for step in (each for each in workload.steps() if eager or each.kind == "decode"):
                    name = f"{workload.deployment} {step} {'eager' if eager else 'graph'}"
                    work = partial(_measure, session, workload, step, eager)
                    session.results.measure("layers", name, work, judged_text)


def _measure(session: Session, workload: Workload, step: Step, eager: bool) -> Row:
    if not eager:
        workload.record_graphs()
    cost, plan, model = _step_cost(workload, step), workload.plan(step, eager=eager), workload.settings.model
    seconds = session.stopwatch.wall_seconds(partial(workload.dummy_rank.runner.execute_model, plan))
    return session.roofline.judge(cost, seconds) | {
        "layers": model.layer_types,
        "dense_layers": model.first_k_dense_replace,
    }


def _step_cost(workload: Workload, step: Step) -> Cost:
    """Adds up the sparse readers' costs, and every other weight but the embedding once."""
    settings, calls = workload.settings, workload.calls(step)
    value_bytes = torch_dtype(settings.dtype).itemsize
    # Values, like the embedding.
    head = settings.model.vocab_size // settings.parallel_config.attn_tp_size * settings.model.hidden_size
    # The experts may be called in pieces, each with the same matrices.
    experts = {id(each.arguments["down"]): each.arguments for each in calls if each.operator == "experts"}
    expert_bytes = sum(tensor_bytes(arguments["gate_up"], arguments["down"]) for arguments in experts.values())
    fp8_values = sum(call.arguments["values"].numel() for call in calls if call.operator == "fp8_linear")

    dense_bytes = workload.dummy_rank.weights.nbytes - expert_bytes - head * value_bytes
    layer_values = (dense_bytes - fp8_values) // value_bytes - head + fp8_values
    sampled = 1 if step.kind == "prefill" else step.size
    costs = [Cost(dense_bytes, 2 * (step.size * layer_values + sampled * head))]
    costs += [call_cost(call, None) for call in calls if call.operator in SPARSE_READERS]
    return Cost(*map(sum, zip(*costs, strict=True)))
