"""This module encodes the messages between the controller and a leader, so that a long prompt holds up neither."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from kimi_launch.workers.messages import CacheEvent, EngineCoreInput, EngineCoreOutputs, Request, TokenIds


class _Choices(msgspec.Struct, array_like=True):
    """These requests are answers to one prompt. What they share travels once, and is one object in the leader."""

    shared: Request  # without its prompt
    prompt: memoryview  # of `TokenIds`
    own: list[tuple[int, int, bool]]  # each one's `id`, `sampling.choice` and `score_prompt`


@dataclass(frozen=True, slots=True, kw_only=True)
class _RelayedEvent(CacheEvent):
    """The controller only passes an event's tokens on, so it leaves them encoded. There may be a million."""

    token_ids: msgspec.Raw  # type: ignore[assignment]


@dataclass(frozen=True, slots=True)
class _ReceivedOutputs(EngineCoreOutputs):
    events: list[_RelayedEvent]  # type: ignore[assignment]


def encode_input(inputs: EngineCoreInput) -> bytes:
    groups: list[_Choices] = []
    last_prompt = None
    for request in inputs.new_requests:
        shared = _as_choice(request, (), 0, 0, False)
        if request.prompt is not last_prompt or shared != groups[-1].shared:
            last_prompt = request.prompt
            packed = last_prompt if isinstance(last_prompt, TokenIds) else TokenIds(last_prompt)
            groups.append(_Choices(shared, memoryview(packed), []))
        groups[-1].own.append((request.id, request.sampling.choice, request.score_prompt))
    return msgspec.msgpack.encode((replace(inputs, new_requests=[]) if groups else inputs, groups))


def decode_input(payload: bytes) -> EngineCoreInput:
    inputs, groups = _INPUT_DECODER.decode(payload)
    for group in groups:
        prompt = TokenIds()
        prompt.frombytes(group.prompt)
        inputs.new_requests.extend(_as_choice(group.shared, prompt, *own) for own in group.own)
    return inputs


def decode_outputs(payload: bytes) -> EngineCoreOutputs:
    return _OUTPUTS_DECODER.decode(payload)


def _as_choice(request: Request, prompt: Sequence[int], request_id: int, choice: int, score_prompt: bool) -> Request:
    sampling = replace(request.sampling, choice=choice)
    return replace(request, id=request_id, prompt=prompt, sampling=sampling, score_prompt=score_prompt)


_INPUT_DECODER = msgspec.msgpack.Decoder(tuple[EngineCoreInput, list[_Choices]])
_OUTPUTS_DECODER = msgspec.msgpack.Decoder(_ReceivedOutputs)
