"""A completion request, checked and turned into the engine's requests."""

from dataclasses import replace
from typing import Annotated, cast

from msgspec import Meta

from kimi_launch.orchestrator.server.body import parse_object, typed_fields
from kimi_launch.orchestrator.server.errors import invalid
from kimi_launch.orchestrator.server.fields import Count, GenerationFields, check_prompt, refuse_unsupported
from kimi_launch.orchestrator.server.generation import request_ids
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.workers.engine.messages import Request

DEFAULT_MAX_TOKENS = 16
MAX_LOGPROBS = 20

Prompt = str | list[int]


class CompletionFields(GenerationFields, frozen=True, kw_only=True):
    prompt: str | list[Count | str | list[Count]]
    best_of: Annotated[int, Meta(ge=1)] = 1
    echo: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    skip_special_tokens: bool = True

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if len(kinds) > 1:
            raise invalid("prompt", "a list must hold only token ids, only strings or only lists of ids")
        return cast(list[Prompt], [self.prompt] if kinds <= {int} else self.prompt)


def parse_completion(body: bytes, model: ServedModel) -> CompletionFields:
    values = parse_object(body)
    refuse_unsupported(values)
    fields = typed_fields(values, CompletionFields)
    fields.check(model)
    if fields.best_of > fields.n:
        raise invalid("best_of", "a value above n is not supported; ask for n answers and pick one")
    return fields


def engine_requests(fields: CompletionFields, model: ServedModel) -> list[Request]:
    """In the order of the reply's choices: the `n` answers to each prompt are adjacent."""
    given = fields.prompts()
    fields.check_fan_out(len(given), prompt_tokens=0)  # before the work of tokenising them
    prompts = [_token_ids(prompt, model) for prompt in given]
    fields.check_fan_out(len(prompts), sum(map(len, prompts)))
    stop_ids = fields.stop_ids(model)
    requests = []
    for prompt in prompts:
        # Without a seed each prompt draws its own, so that a repeated prompt gets fresh answers.
        sampling = fields.sampling(model, logprobs=fields.logprobs)
        requests += [
            Request(
                id=next(request_ids),
                prompt=prompt,
                max_tokens=fields.token_budget(len(prompt), model, default=DEFAULT_MAX_TOKENS),
                sampling=replace(sampling, choice=choice),
                stop_ids=stop_ids,
                score_prompt=fields.echo and fields.logprobs is not None,
                cache_salt=fields.cache_salt,
            )
            for choice in range(fields.n)
        ]
    return requests


def _token_ids(prompt: Prompt, model: ServedModel) -> list[int]:
    if isinstance(prompt, str):
        if model.tokenizer is None:
            raise invalid("prompt", "this model's folder has no tokenizer files; send token ids")
        prompt = model.tokenizer.encode(prompt)
    check_prompt(prompt, model)
    return prompt
