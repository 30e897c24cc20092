"""This module encodes the messages between the controller and a leader, so that a long prompt holds up neither."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from kimi_launch.workers.messages import CacheEvent, EngineCoreInput, EngineCoreOutputs, Request, TokenIds

EVENT_BLOCKS_AT_ONCE = 512  # in one message; with their tokens, they take the controller about a millisecond

_Own = tuple[int, int, bool]  # a request's `id`, `sampling.choice` and `score_prompt`
_Resumed = dict[int, tuple[list[int], int]]  # `output_ids` and `num_prompt_scores` by id, for those that have any


class _Choices(msgspec.Struct, array_like=True):
    """These requests are answers to one prompt. What they share travels once, and is one object in the leader."""

    shared: Request  # without its prompt
    prompt: memoryview  # of `TokenIds`
    own: list[_Own]
    resumed: _Resumed


def encode_input(inputs: EngineCoreInput) -> bytes:
    groups: list[_Choices] = []
    last_prompt = None
    for request in inputs.new_requests:
        shared = _as_choice(request, (), (0, 0, False), {})
        if request.prompt is not last_prompt or shared != groups[-1].shared:
            last_prompt = request.prompt
            packed = last_prompt if isinstance(last_prompt, TokenIds) else TokenIds(last_prompt)
            groups.append(_Choices(shared, memoryview(packed), [], {}))
        groups[-1].own.append((request.id, request.sampling.choice, request.score_prompt))
        if request.output_ids or request.num_prompt_scores:
            groups[-1].resumed[request.id] = request.output_ids, request.num_prompt_scores
    return msgspec.msgpack.encode((replace(inputs, new_requests=[]) if groups else inputs, groups))


def decode_input(payload: bytes) -> EngineCoreInput:
    inputs, groups = _INPUT_DECODER.decode(payload)
    for group in groups:
        prompt = TokenIds()
        prompt.frombytes(group.prompt)
        inputs.new_requests.extend(_as_choice(group.shared, prompt, own, group.resumed) for own in group.own)
    return inputs


def encode_outputs(report: EngineCoreOutputs) -> Iterator[bytes]:
    """Yields the report, after as many reports of events alone as keep each one short."""
    events, num_blocks = list[CacheEvent](), 0
    for event in (part for whole in report.events for part in _split(whole)):
        if num_blocks + len(event.hashes) > EVENT_BLOCKS_AT_ONCE:
            yield _OUTPUTS_ENCODER.encode(replace(report, outputs=[], events=events, kv_offers=[], ended_imports={}))
            report, events, num_blocks = replace(report, prefix_cache_reset=False), [], 0
        events.append(event)
        num_blocks += len(event.hashes)
    yield _OUTPUTS_ENCODER.encode(replace(report, events=events) if events else report)


def decode_outputs(payload: bytes) -> EngineCoreOutputs:
    return _OUTPUTS_DECODER.decode(payload)


def _split(event: CacheEvent) -> Iterator[CacheEvent]:
    if len(event.hashes) <= EVENT_BLOCKS_AT_ONCE:
        yield event
        return
    block_size = len(event.token_ids) // len(event.hashes)
    for first in range(0, len(event.hashes), EVENT_BLOCKS_AT_ONCE):
        end = first + EVENT_BLOCKS_AT_ONCE
        yield replace(
            event,
            hashes=event.hashes[first:end],
            parent=event.hashes[first - 1] if first and event.stored else event.parent,
            token_ids=event.token_ids[first * block_size : end * block_size],
            extras=event.extras[first:end],
        )


def _as_choice(request: Request, prompt: Sequence[int], own: _Own, resumed: _Resumed) -> Request:
    request_id, choice, score_prompt = own
    output_ids, num_prompt_scores = resumed.get(request_id, ([], 0))
    return replace(
        request,
        id=request_id,
        prompt=prompt,
        sampling=replace(request.sampling, choice=choice),
        score_prompt=score_prompt,
        output_ids=output_ids,
        num_prompt_scores=num_prompt_scores,
    )


_INPUT_DECODER = msgspec.msgpack.Decoder(tuple[EngineCoreInput, list[_Choices]])
_OUTPUTS_ENCODER = msgspec.msgpack.Encoder(enc_hook=TokenIds.tolist)
_OUTPUTS_DECODER = msgspec.msgpack.Decoder(EngineCoreOutputs)
