import json
from dataclasses import replace

import pytest

pytest.importorskip("llguidance")

import jsonschema

from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.orchestrator.chat.markup import close_tag, open_tag
from kimi_launch.workers.messages import Constraint, Request, SamplingParams
from tests.support.golden import text_cases
from tests.support.grammars import MINI, Model, conversation, json_schema, members, tool
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for

pytestmark = pytest.mark.slow

MODEL = Model(MINI)
CASE = text_cases("mini-k3")["len17"]
SCHEMA = members(a={"type": "string", "maxLength": 4}, b={"enum": [1, 2]}) | {"additionalProperties": False}
AS_JSON = k3_constraint(conversation(response_format=json_schema(SCHEMA)), MODEL.grammars)
AS_CALL = k3_constraint(
    conversation(tools=[tool("f", members(a={"enum": ["x", "y"]}))], tool_choice=tool("f"), reasoning_effort="none"),
    MODEL.grammars,
)
ENDING = MODEL.encode([*close_tag("think"), *open_tag("response")])
# Random weights would neither stop thinking nor keep their whitespace short.
BIAS = {MINI.special_ids["<|close|>"]: 8.0} | dict.fromkeys(b" \t\r\n", -50.0)


def engine_with(**changes):
    return loaded_rank(settings_for(**changes)).engine(MODEL.grammars.matcher)


def constrained(request_id, constraint, **sampling):
    return Request(
        id=request_id,
        prompt=CASE["prompt"],
        max_tokens=180,
        sampling=SamplingParams(logit_bias=BIAS, seed=request_id, **sampling),
        stop_ids=MODEL.end_ids,
        constraint=constraint,
    )


REQUESTS = [
    greedy(0, CASE["prompt"], len(CASE["greedy"])),
    constrained(1, AS_JSON),
    constrained(2, AS_JSON, temperature=1.0, top_p=0.5),
    constrained(3, AS_JSON, temperature=1.5, top_k=5, repetition_penalty=1.1),
    constrained(4, AS_CALL, temperature=1.0, top_k=400, logprobs=2),
]


@pytest.fixture(scope="module")
def engine():
    return engine_with()


@pytest.fixture(scope="module")
def outputs(engine):
    return complete(engine, REQUESTS)


def test_constrained_and_free_requests_share_a_batch(outputs):
    free, *answers, call = outputs
    assert free.token_ids == CASE["greedy"]
    assert {output.finish_reason for output in (*answers, call)} == {"stop"}
    for answer in answers:
        jsonschema.validate(json.loads(MODEL.parse(answer.token_ids, "think")[0]), SCHEMA)
    [(name, arguments)] = MODEL.parse(call.token_ids, "response")[1]
    assert (name, json.loads(arguments)) in [("f", {"a": "x"}), ("f", {"a": "y"})]


def test_a_grammar_keeps_its_place_across_chunks_and_preemptions(outputs):
    cramped = engine_with(
        max_num_tokens=23, tokens_per_block=4, max_seq_len=160, kv_cache_max_tokens=160, enable_block_reuse=False
    )
    assert [output.token_ids for output in complete(cramped, REQUESTS[:4])] == [each.token_ids for each in outputs[:4]]
    assert cramped.scheduler.stats.preemptions


def test_a_resumed_request_keeps_its_place_in_its_grammar():
    engine, request = engine_with(max_layers=2), replace(REQUESTS[4], max_tokens=16)
    whole = complete(engine, [request])[0].token_ids
    resumed = replace(request, output_ids=whole[:10])
    rest, unconstrained = complete(engine, [resumed, replace(resumed, id=5, constraint=None)])
    assert rest.token_ids == whole[10:] != unconstrained.token_ids


def test_with_no_stop_ids_a_finished_answer_goes_on_ending(engine, outputs):
    whole = outputs[1].token_ids
    [output] = complete(engine, [replace(REQUESTS[1], stop_ids=frozenset(), max_tokens=len(whole) + 3)])
    assert (output.token_ids[:-3], output.finish_reason) == (whole, "length")
    assert set(output.token_ids[-3:]) <= MODEL.end_ids


def test_a_grammar_that_has_ended_overrules_min_tokens(engine, outputs):
    [output] = complete(engine, [replace(REQUESTS[4], min_tokens=180)])
    assert (output.token_ids, output.finish_reason) == (outputs[4].token_ids, "stop")


def test_a_failed_grammar_fails_its_request_alone(engine):
    free, failed = complete(engine, [REQUESTS[0], constrained(1, Constraint(AS_CALL.grammar, [0]))])
    assert (free.token_ids, failed.token_ids, failed.finish_reason) == (CASE["greedy"], [], "error")


def budgeted(request_id, budget, max_tokens=30):
    constraint = k3_constraint(replace(conversation(), thinking_budget=budget), MODEL.grammars)
    return greedy(request_id, CASE["prompt"], max_tokens, constraint=constraint)


def plans_of(engine):
    start, plans = engine.runner.start, []
    engine.runner.start = lambda plan: (plan.runs_model and plans.append(plan)) or start(plan)
    return plans


def test_a_thinking_budget_changes_nothing_until_it_is_spent(engine):
    free, unspent, spent = complete(engine, [budgeted(0, None), budgeted(1, 1000), budgeted(2, 5)])
    assert unspent.token_ids == free.token_ids
    assert spent.token_ids[: 5 + len(ENDING)] == free.token_ids[:5] + ENDING


def test_a_thinking_budget_counts_the_tokens_before_a_resumption():
    engine, request = engine_with(max_layers=2), budgeted(0, 5, 8 + len(ENDING))
    whole = complete(engine, [request])[0].token_ids
    assert whole[5 : 5 + len(ENDING)] == ENDING
    cuts = (3, 5, 6, 5 + len(ENDING))  # before the ending, at its start, inside it and after it
    rests = complete(engine, [replace(request, id=cut, output_ids=whole[:cut]) for cut in cuts])
    assert [each.token_ids for each in rests] == [whole[cut:] for cut in cuts]


@pytest.mark.parametrize("budget", [0, 1, 2, 3, 8, 1000])
def test_a_thinking_budget_sends_masks_only_for_its_ending_and_keeps_the_overlap(budget):
    engine, length = engine_with(max_layers=2), 14 + len(ENDING)
    plans = plans_of(engine)
    [output] = complete(engine, [budgeted(0, budget, length)])
    forced = range(budget, min(budget + len(ENDING), length))  # step n samples token n
    assert [output.token_ids[step] for step in forced] == ENDING[: len(forced)]
    assert set(forced) <= {step for step, plan in enumerate(plans) if plan.masked} <= {*forced, forced.stop}
    assert all(plan.ahead for plan in plans[1:])


@pytest.mark.parametrize("budget", [3, 4, 5, 6, 7, 1000])
def test_drafts_get_masks_only_where_they_could_pass_a_thinking_budget(budget):
    request = budgeted(0, budget)
    [expected] = complete(engine_with(max_layers=2), [request])
    [free] = complete(engine_with(max_layers=2), [budgeted(0, None)])
    engine = engine_with(max_layers=2, max_draft_len=3, draft_backoff=False)
    text = request.prompt + free.token_ids  # These drafts reason on past the budget.
    engine.scheduler.draft_planner.drafts = lambda spec: text[len(spec.token_ids) :][:3]
    plans = plans_of(engine)
    assert complete(engine, [request])[0].token_ids == expected.token_ids
    assert plans[1].masked == (budget < 5)  # Its four rows sample the second to fifth tokens.
    assert any(plan.masked for plan in plans) == (budget < 1000)
