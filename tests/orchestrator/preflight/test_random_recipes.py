import json
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kimi_launch import check
from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.preflight.terminal import describe
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.recipe.reading import with_defaults
from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes, page_table_bytes
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.golden import MODELS
from tests.support.gpu.meta import meta_rank
from tests.support.gpu.triton_trace import recorded_launches

one_of = st.sampled_from
PUBLISHED = ["moonshotai/Kimi-K3", "moonshotai/Kimi-Linear-48B-A3B-Instruct"]
RANKS = [1, 2, 7, 8, 12, 16, 16, 24, 32, 64]
DRAFTERS = [{"decoding_type": kind, "max_draft_len": 7} for kind in ("SA", "DSpark", "Eagle3")]


def section(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def recipes(models, ranks):
    cluster = st.fixed_dictionaries(
        {"gpu": one_of([*GPUS, "cpu"])},
        optional={
            "nodes": st.integers(1, 5),
            "gpus_per_node": one_of([1, 3, 8]),
            "host_memory": one_of([0, "64GiB", "2TB"]),
        },
    )
    return st.fixed_dictionaries(
        {"model": one_of(models), "cluster": cluster, "tensor_parallel_size": one_of(ranks)},
        optional={
            "moe_expert_parallel_size": one_of(ranks),
            "enable_attention_dp": st.booleans(),
            "decode_context_parallel_size": one_of([1, 2, 3, 16]),
            "dtype": one_of(["bfloat16", "float32"]),
            "fp8_weights": st.booleans(),
            "fp8_activations": st.booleans(),
            "max_layers": one_of([1, 4, 1000]),
            "max_batch_size": one_of([1, 7, 300, 65536]),
            "max_num_tokens": one_of([1, 100, 2**17]),
            "max_seq_len": one_of([2, 777, 2**17, 2**22]),
            "enable_chunked_prefill": st.booleans(),
            "pipeline_parallel_size": one_of([1, 1, 2, 2, 3]),
            "pp_partition": one_of([None, None, [47, 46], [1, 3], [2, 0, 2], [-1, 5]]),
            "attention_dp_size": one_of([None, 1, 2, 3, 4]),
            "moe_config": section(max_num_tokens=one_of([1, 4096])),
            "cuda_graph_config": one_of([None, {"max_batch_size": 4}]),
            "speculative_config": one_of(DRAFTERS),
            "kernels": section(
                backend=one_of(["torch", "triton"]), mla_decode=one_of(["triton", "trtllm-gen", "cute-dsl"])
            ),
            "kv_cache_config": section(
                dtype=one_of(["fp8", "bfloat16"]),
                free_gpu_memory_fraction=one_of([0.001, 0.25, 1]),
                max_tokens=one_of([1, 5000, 10**9]),
                tokens_per_block=one_of([1, 48, 4096]),
                host_cache_size=one_of(["1MiB", "32GiB", "1TiB"]),
            ),
        },
    )


def fleets(models, ranks):
    """A side takes its keys from another random recipe, mostly those of the layout."""
    layout = {"tensor_parallel_size", "pipeline_parallel_size", "enable_attention_dp", "decode_context_parallel_size"}
    others = st.sets(one_of(["dtype", "max_seq_len", "speculative_config", "kv_cache_config", "max_layers"]))
    side = st.builds(
        lambda recipe, kept, count: {key: recipe[key] for key in recipe if key in layout | kept} | count,
        recipes(models, ranks),
        others,
        section(instances=one_of([1, 2, 3, None])),
    )
    fleet = section(instances=one_of([1, 2, 3, 100]), disaggregation=section(prefill=side, decode=side))
    return st.builds(operator.or_, recipes(models, ranks), fleet.filter(bool))


def codes_after(recipe, changes):
    """With the changes typed as a user would type them."""
    pairs = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    return {problem.code for problem in check(recipe, pairs).problems}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(recipes(PUBLISHED, RANKS))
@pytest.mark.slow
def test_no_crash_and_no_remedy_that_fails(recipe):
    assert_remedies_work(recipe)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(fleets(PUBLISHED, RANKS))
@pytest.mark.slow
def test_the_same_for_fleets_whose_run_folder_reads_back(recipe):
    assert_remedies_work(recipe)
    read = read_recipe(recipe)
    sides = [[side.settings for side in read_input(each)[0].sides] for each in (read, read_recipe(with_defaults(read)))]
    assert sides[0] == sides[1]


def assert_remedies_work(recipe):
    report = check(recipe)
    assert json.loads(report.to_json())["ok"] == (not report.problems)
    assert list(describe(report))
    codes = {problem.code for problem in report.problems}
    assert len(codes) == len(report.problems)
    for problem in report.problems:
        assert len({json.dumps(remedy.set, sort_keys=True) for remedy in problem.remedies}) == len(problem.remedies)
        for remedy in problem.remedies:
            assert codes_after(recipe, remedy.set) <= codes - {problem.code}
    if report.fix is not None:
        assert "cluster.gpu" not in report.fix
        assert not codes_after(recipe, report.fix)
        assert all(problem.remedies for problem in report.problems)
    elif report.ok:
        assert report.memory.steady_bytes <= report.memory.capacity_bytes
        assert report.capacity.sequences_at_max_len


@settings(max_examples=60, derandomize=True, deadline=None)
@given(recipes([str(folder) for folder in MODELS.values()], [1, 2, 3, 4, 8, 16]))
@pytest.mark.slow
def test_the_engine_builds_and_steps_whatever_is_accepted(recipe):
    report = check(recipe)
    if not report.ok and report.fix is None:
        return
    deployment_config = prepare(require_feasible(read_recipe(recipe, values=report.fix))[0])
    engine, budget = deployment_config.settings, deployment_config.budget
    # The host's copy of the page tables is real memory, of which a GPU node has far more than this machine.
    assume(page_table_bytes(engine) <= 2**28)
    layout = engine.parallel_config
    for stage, memory in enumerate(budget.stage_memories):
        last_rank = (stage + 1) * layout.tp_size - 1
        with meta_rank(engine, budget.sizes, last_rank) as (runner, weights, pools), recorded_launches():
            assert (weights.nbytes, pools.nbytes) == (memory.weights_bytes, memory.cache_bytes)
            scheduler = Scheduler(engine, PoolSizes(min(budget.pages, 100)))
            scheduler.add_request(Request(id=0, prompt=[1], max_tokens=2))
            for _ in range(min(2, engine.max_seq_len - 1)):
                plan = scheduler.schedule()
                plan.num_tokens_across_dp = (1,) * layout.dp_size if layout.dp_size > 1 else ()
                started = runner.start(plan)
                assert stage < layout.pp_size - 1 or started.token_ids.shape == (1,)
                scheduler.update_from_output(plan, ModelRunnerOutput([1]))
