import pickle
from dataclasses import replace

from kimi_launch.orchestrator.cluster.encoding import (
    EVENT_BLOCKS_AT_ONCE,
    decode_input,
    decode_outputs,
    encode_input,
    encode_outputs,
)
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from kimi_launch.workers.messages import (
    CacheEvent,
    EngineCoreInput,
    EngineCoreOutputs,
    Request,
    RequestOutput,
    SamplingParams,
    SchedulerStats,
    TokenIds,
)
from kimi_launch.workers.scheduler.request import RequestState
from tests.orchestrator.cluster.settings import BLOCK, dep_settings

PROMPT = TokenIds(range(10_000))
FIRST = Request(
    id=0,
    prompt=PROMPT,
    block_hashes=hash_prompt(PROMPT, BLOCK),
    max_tokens=5,
    sampling=SamplingParams(logit_bias=dict.fromkeys(range(1000), 1.0)),
)


def test_the_choices_of_a_prompt_share_it_on_the_wire_and_while_they_wait():
    choices = [replace(FIRST, id=n, sampling=replace(FIRST.sampling, choice=n), score_prompt=not n) for n in range(16)]
    payload = encode_input(EngineCoreInput(choices))
    assert len(payload) < len(encode_input(EngineCoreInput([FIRST]))) + 100
    received = decode_input(payload).new_requests
    assert received == choices
    assert len({(id(each.prompt), id(each.block_hashes), id(each.sampling.logit_bias)) for each in received}) == 1
    assert all(RequestState(each, dep_settings(1), 0).token_ids is received[0].prompt for each in received)


def test_resumed_choices_still_share_their_prompt():
    choices = [replace(FIRST, id=-n, output_ids=[7] * (n - 1), num_prompt_scores=n % 2) for n in range(1, 5)]
    payload = encode_input(EngineCoreInput(choices))
    assert len(payload) < len(encode_input(EngineCoreInput([FIRST]))) + 100
    assert decode_input(payload).new_requests == choices


def test_requests_that_share_only_their_prompt_stay_apart():
    inputs = EngineCoreInput([FIRST, replace(FIRST, id=1, max_tokens=6), replace(FIRST, id=2, prompt=[7])], [9])
    assert decode_input(encode_input(inputs)) == inputs


def test_packed_ids_stand_in_for_a_list_on_the_other_ranks_too():
    ids = pickle.loads(pickle.dumps(TokenIds([5, 6, 7])))
    assert (ids, ids[-1], type(ids[1:]), ids != [5, 6, 7], ids != [5, 6]) == ([5, 6, 7], 7, list, False, True)


def test_many_events_come_in_short_reports_before_the_outputs():
    blocks, chain = list(range(1, 1300)), {"kind": "mla_attention", "medium": "GPU"}
    tokens, extras = TokenIds(range(len(blocks) * BLOCK)), [[("cache_salt", str(block))] for block in blocks]
    stored = CacheEvent(stored=True, hashes=blocks, parent=0, token_ids=tokens, extras=extras, **chain)
    removed = [CacheEvent(stored=False, hashes=[block], **chain) for block in blocks]
    report = EngineCoreOutputs([RequestOutput(1, [8])], SchedulerStats(running=1), [stored, *removed])
    reports = list(map(decode_outputs, encode_outputs(report)))
    assert [each.outputs for each in reports] == [[]] * (len(reports) - 1) + [report.outputs]
    assert max(sum(len(event.hashes) for event in each.events) for each in reports) == EVENT_BLOCKS_AT_ONCE
    events = [event for each in reports for event in each.events]
    assert events[3:] == removed
    assert [event.parent for event in events[:3]] == [event.hashes[0] - 1 for event in events[:3]]
    for name, whole in (("hashes", blocks), ("token_ids", tokens), ("extras", extras)):
        assert [value for event in events[:3] for value in getattr(event, name)] == whole
