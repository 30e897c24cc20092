"""This module checks a completion request and turns it into the engine's requests."""

from dataclasses import replace
from typing import Annotated, Any, cast

from msgspec import Meta, ValidationError, convert, structs

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.markup import Picture
from kimi_launch.orchestrator.chat.prompt import Prompt
from kimi_launch.orchestrator.server.affinity import session_of
from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.fields import (
    MAX_LOGPROBS,
    MAX_SCORING_PROMPT_TOKENS,
    Count,
    GenerationFields,
    check_ids,
    check_prompt,
    check_scored_tokens,
    refuse_unsupported,
)
from kimi_launch.orchestrator.server.generation import request_ids
from kimi_launch.orchestrator.server.json_pieces import spans
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.validation import typed_fields
from kimi_launch.workers.messages import Request, TokenIds

DEFAULT_MAX_TOKENS = 16

PromptInput = str | list[int] | TokenIds

_IDS_AT_ONCE = 32768  # are checked, packed or freed in one call, which holds the GIL

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"max_completion_tokens": (), "response_format": ({"type": "text"},)}


class CompletionFields(GenerationFields, frozen=True, kw_only=True):
    """These are the fields of a completion request."""

    prompt: str | list[Count | str | list[Count]]  # `parse_completion` packs its ids.
    best_of: Annotated[int, Meta(ge=1)] = 1
    echo: bool = False
    image_data: tuple[str, ...] | str = ()  # an image for each media pad in the prompts
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    skip_special_tokens: bool = True

    def prompts(self) -> list[PromptInput]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if len(kinds) > 1:
            raise InvalidRequest("prompt", "a list must hold only token ids, only strings or only lists of ids")
        return cast(list[PromptInput], [self.prompt] if kinds <= {int} else self.prompt)


def parse_completion(body: bytes, model: ServedModel) -> CompletionFields:
    values = parse_object(body)
    refuse_unsupported(values, _UNSUPPORTED)
    if packed := _packed_prompts(values.get("prompt")):
        fields = structs.replace(typed_fields(values | {"prompt": []}, CompletionFields), prompt=packed)
    else:
        fields = typed_fields(values, CompletionFields)
    fields.check(model)
    if fields.best_of > fields.n:
        raise InvalidRequest("best_of", "a value above n is not supported; ask for n answers and pick one")
    return fields


def engine_requests(fields: CompletionFields, model: ServedModel) -> list[Request]:
    """Returns the requests in the order of the reply's choices, where the `n` answers to a prompt are adjacent."""
    given = fields.prompts()
    fields.check_fan_out(len(given), prompt_tokens=0)  # before the work of tokenising them
    prompts = _prompts(given, fields, model)
    images = [image for prompt in prompts for image in prompt.images]
    fields.check_fan_out(len(prompts), sum(len(prompt.token_ids) for prompt in prompts), images)
    stop_ids = fields.stop_ids(model)
    requests = []
    for prompt in prompts:
        # Without a seed each prompt draws its own, so that a repeated prompt gets fresh answers.
        sampling = fields.sampling(model, logprobs=fields.logprobs)
        max_tokens = fields.token_budget(
            len(prompt.token_ids), model, default=max(DEFAULT_MAX_TOKENS, fields.min_tokens)
        )
        block_hashes = model.block_hashes(prompt, fields.cache_salt)
        requests += [
            Request(
                id=next(request_ids),
                prompt=prompt.token_ids,
                block_hashes=block_hashes,
                max_tokens=max_tokens,
                min_tokens=min(fields.min_tokens, max_tokens),
                priority=fields.priority,
                sampling=replace(sampling, choice=choice),
                stop_ids=stop_ids,
                score_prompt=fields.echo and fields.logprobs is not None and choice == 0,  # The others share it.
                cache_salt=fields.cache_salt,
                session=session_of(fields.prompt_cache_key),
                images=tuple(prompt.images),
            )
            for choice in range(fields.n)
        ]
    if fields.logprobs is not None:
        echoed = sum(len(request.prompt) for request in requests if request.score_prompt)
        check_scored_tokens("logprobs", fields.logprobs, echoed + sum(request.max_tokens for request in requests))
    return requests


def _packed_prompts(prompt: Any) -> list[TokenIds] | None:
    """Moves the ids out of `prompt`, if all are valid. Any other value is left to the check that names its fault."""
    if not (isinstance(prompt, list) and prompt):
        return None
    lists, packed = prompt if isinstance(prompt[0], list) else [prompt], []
    for ids in lists:
        if not isinstance(ids, list):
            return None
        packed.append(TokenIds())
        try:
            for span in spans(len(ids), _IDS_AT_ONCE):
                packed[-1].fromlist(convert(ids[span], list[Count]))
        except (ValidationError, OverflowError):
            return None
    for ids in lists:
        while ids:
            del ids[-_IDS_AT_ONCE:]
    return packed


def _prompts(given: list[PromptInput], fields: CompletionFields, model: ServedModel) -> list[Prompt]:
    urls = [fields.image_data] if isinstance(fields.image_data, str) else fields.image_data
    pictures = [Picture(url, f"image_data[{index}]") for index, url in enumerate(urls)]
    if pictures:  # without them, a pad is an ordinary token
        if len(given) > 1:
            raise InvalidRequest("image_data", "it goes with one prompt; send a request for each")
        pad_id = model.prompt("prompt").pad_id("image_data")
        pads = 0 if isinstance(given[0], str) else given[0].count(pad_id)
        if pads != len(pictures):
            reason = f"it has {len(pictures)} images, and the prompt {pads} media pads"
            raise InvalidRequest("image_data", f"{reason}; send token ids, with one {pad_id} for each image")
    prompts, tokens = [], 0
    for each in given:
        prompt = model.prompt("prompt")
        if isinstance(each, list):  # It could not be packed, so an id is huge.
            check_ids("prompt", each, model)
        prompts.append(prompt.add([each]) if isinstance(each, str) else prompt.add_ids(each, pictures))
        check_prompt(prompt.token_ids, model, "prompt")
        tokens += len(prompt.token_ids)
        if fields.logprobs is not None and tokens > MAX_SCORING_PROMPT_TOKENS:
            reason = f"with logprobs, the prompts may have {MAX_SCORING_PROMPT_TOKENS} tokens in all"
            raise InvalidRequest("prompt", f"{reason}; split the request")
    return prompts
