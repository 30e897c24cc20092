import pickle
from dataclasses import replace

import msgspec

from kimi_launch.orchestrator.cluster.encoding import decode_input, decode_outputs, encode_input
from kimi_launch.orchestrator.controller.kv_events.wire import BatchEncoder
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from kimi_launch.workers.messages import (
    CacheEvent,
    EngineCoreInput,
    EngineCoreOutputs,
    Request,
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


def test_requests_that_share_only_their_prompt_stay_apart():
    inputs = EngineCoreInput([FIRST, replace(FIRST, id=1, max_tokens=6), replace(FIRST, id=2, prompt=[7])], [9])
    assert decode_input(encode_input(inputs)) == inputs


def test_packed_ids_stand_in_for_a_list_on_the_other_ranks_too():
    ids = pickle.loads(pickle.dumps(TokenIds([5, 6, 7])))
    assert (ids, ids[-1], type(ids[1:]), ids != [5, 6, 7], ids != [5, 6]) == ([5, 6, 7], 7, list, False, True)


def test_an_events_tokens_are_published_without_being_decoded():
    event = CacheEvent(stored=True, kind="mla_attention", medium="GPU", hashes=[2**63], token_ids=[300] * BLOCK)
    received = decode_outputs(msgspec.msgpack.encode(EngineCoreOutputs([], SchedulerStats(), [event]))).events
    assert isinstance(received[0].token_ids, msgspec.Raw)
    encoder = BatchEncoder(dep_settings(1))
    assert encoder.encode(received, 0, 1.0) == encoder.encode([event], 0, 1.0)
