"""This module defines the request fields that all generating routes share, and turns them into sampling params."""

import secrets
from collections.abc import Collection, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.workers.messages import Image, SamplingParams, TokenIds

MAX_SEQUENCES = 1024  # n x prompts
MAX_TOTAL_IDS = 2**24  # each sequence that runs has its own copy of the prompt, biases and stop ids on a rank
MAX_TOTAL_PIXEL_BYTES = 2**31  # and of its images
MAX_LOGPROBS = 20
# The controller holds 8 bytes for each entry until the reply has gone. An alternative is one entry, and the token
# itself, with its id, log-probability, offset and text, counts as four.
MAX_SCORED_ENTRIES = 80_000_000
ENTRIES_PER_TOKEN = 4
MAX_SCORING_PROMPT_TOKENS = 2**21  # in a request with logprobs; checking and freeing their ids holds the GIL
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_SALT_CHARS = 1024
# Below these, FP32 sampling would divide by zero or keep no token.
MIN_TEMPERATURE = 1e-5
MIN_TOP_P = 1e-9

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]

# These fields of other servers would change the answer. Each is listed with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "ebnf": (),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "lora_path": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "regex": (),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
}


class StreamOptions(Struct, frozen=True):
    """These options apply only to a streamed reply."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationFields(Struct, frozen=True, kw_only=True):
    """These are the sampling and stopping options of both completions and chats."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: list[Count] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=MAX_SALT_CHARS)] | None = None
    prompt_cache_key: str | None = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    user: str | None = None

    @property
    def stop_strings(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def check(self, model: ServedModel) -> None:
        """Refuses what the types alone cannot."""
        check_model(self.model, model)
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise InvalidRequest("seed", "it must fit in 64 bits")
        if self.priority < 0 and not model.allow_priority:
            reason = f"{self.priority} would go ahead of other requests, which this server does not allow"
            raise InvalidRequest("priority", f"{reason}; send 0 or more, or serve with server.allow_priority: true")
        param, limit = self.token_limit()
        if limit is not None and self.min_tokens > limit:
            raise InvalidRequest("min_tokens", f"{self.min_tokens} is above {param} ({limit}); lower it")
        if self.stop_strings and model.tokenizer is None:
            raise InvalidRequest("stop", "this model's folder has no tokenizer files; use stop_token_ids")
        check_ids("logit_bias", self.logit_bias, model)
        check_ids("stop_token_ids", self.stop_token_ids, model)

    def check_fan_out(self, prompts: int, prompt_tokens: int, images: Sequence[Image] = ()) -> None:
        param = "n" if self.n > 1 else "prompt"
        ids = prompt_tokens + prompts * (len(self.logit_bias) + len(self.stop_token_ids))
        for count, unit, limit in (
            (prompts, "prompts", MAX_SEQUENCES),
            (ids, "token ids", MAX_TOTAL_IDS),
            (sum(len(image.pixels.rgb) for image in images if image.pixels), "bytes of pixels", MAX_TOTAL_PIXEL_BYTES),
        ):
            if self.n * count > limit:
                raise InvalidRequest(param, f"n ({self.n}) x {count} {unit} is above {limit}; split the request")

    def token_limit(self) -> tuple[str, int | None]:
        """Returns the name of the field that limits the answer's length, and its value."""
        return "max_tokens", self.max_tokens

    def token_budget(self, prompt_tokens: int, model: ServedModel, *, default: int) -> int:
        room, (param, asked) = model.max_seq_len - prompt_tokens, self.token_limit()
        if asked is None:
            return min(default, room)
        if asked > room:
            raise InvalidRequest(
                param,
                f"{asked} and the prompt's {prompt_tokens} tokens pass max_seq_len "
                f"({model.max_seq_len}); ask for at most {room}",
            )
        return asked

    def stop_ids(self, model: ServedModel) -> frozenset[int]:
        asked = frozenset(self.stop_token_ids)
        if self.ignore_eos:
            return asked
        return asked | model.end_ids if asked else model.end_ids  # Each token is looked up, so sharing pays.

    def sampling(self, model: ServedModel, *, logprobs: int | None) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature if self.temperature >= MIN_TEMPERATURE else 0.0,
            top_p=max(self.top_p, MIN_TOP_P),
            top_k=self.top_k if 0 < self.top_k < model.vocab_size else 0,
            min_p=self.min_p,
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            logprobs=None if logprobs is None else min(logprobs, model.vocab_size),
        )


def check_model(name: str | None, model: ServedModel) -> None:
    if name is not None and not model.answers_to(name):
        message = f"model {name!r:.100} is not served here; use {model.name!r}, or add it to server.model_aliases"
        raise ApiError(message, param="model", status=404, code="model_not_found")


def refuse_unsupported(values: dict[str, Any], on_this_route: dict[str, tuple[Any, ...]]) -> None:
    for name, harmless in (UNSUPPORTED | on_this_route).items():
        if name in values and values[name] not in harmless:
            raise InvalidRequest(name, "this field is not supported; leave it out")


def check_prompt(prompt: TokenIds, model: ServedModel, param: str) -> None:
    if not prompt:
        raise InvalidRequest(param, "it is empty")
    if len(prompt) >= model.max_seq_len:
        raise ContextOverflow(param, len(prompt), model.max_seq_len)
    if len(prompt) > model.max_prompt_tokens:
        remedy = "serve with enable_chunked_prefill: true, without which a prompt must fit in max_num_tokens"
        raise ContextOverflow(param, len(prompt), model.max_prompt_tokens, remedy)
    check_ids(param, [int(np.asarray(prompt).max())], model)


def max_scored_tokens(alternatives: int) -> int:
    return MAX_SCORED_ENTRIES // (alternatives + ENTRIES_PER_TOKEN)


def check_scored_tokens(param: str, alternatives: int, tokens: int) -> None:
    if tokens > (limit := max_scored_tokens(alternatives)):
        reason = f"the request may score {tokens} tokens, and with {alternatives} alternatives the limit is {limit}"
        raise InvalidRequest(param, f"{reason}; lower n, max_tokens or the alternatives, or split the request")


def check_ids(param: str, ids: Collection[int], model: ServedModel) -> None:
    if ids and (largest := max(ids)) >= model.vocab_size:
        raise InvalidRequest(param, f"token id {largest} is outside the vocabulary (0 to {model.vocab_size - 1})")
