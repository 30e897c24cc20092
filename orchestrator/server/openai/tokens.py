"""This module answers `POST /tokenize` and `POST /detokenize`, in vLLM's shapes."""

from msgspec import Struct

from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest
from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.fields import Count, check_ids, check_model
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.server.validation import typed_fields

MAX_TOKENS = 2**21  # above any max_seq_len, so that a client can learn by how much a prompt is too long
MAX_TEXT_BYTES = 2**26
_IDS_AT_ONCE = 65536  # joined in one call, which holds the GIL


class _TokenizeFields(Struct, frozen=True):
    model: str | None = None
    prompt: str | None = None
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class _DetokenizeFields(Struct, frozen=True):
    tokens: list[Count]
    model: str | None = None


def tokenize(body: bytes, model: ServedModel) -> Json:
    values = parse_object(body)
    fields = typed_fields(values, _TokenizeFields)
    check_model(fields.model, model)
    has_prompt, has_messages = fields.prompt is not None, "messages" in values
    if has_prompt == has_messages:
        raise InvalidRequest("prompt", "give either `prompt` or `messages`")
    if fields.prompt is None:
        conversation = read_conversation(values, awaits_answer=fields.add_generation_prompt)
        param, pieces = "messages", model.require_dialect().render(conversation)
    else:
        param, pieces = "prompt", [fields.prompt]
    try:
        prompt = model.prompt(param, MAX_TOKENS).add(pieces)
    except ContextOverflow:
        raise InvalidRequest(param, f"the prompt is longer than the {MAX_TOKENS} tokens allowed; shorten it") from None
    labels = [model.vocabulary.label(token) for token in prompt.token_ids] if fields.return_token_strs else None
    count = len(prompt.token_ids)
    return {"count": count, "max_model_len": model.max_seq_len, "tokens": prompt.token_ids, "token_strs": labels}


def detokenize(body: bytes, model: ServedModel) -> Json:
    fields = typed_fields(parse_object(body), _DetokenizeFields)
    check_model(fields.model, model)
    if model.tokenizer is None:
        raise InvalidRequest("tokens", "this model's folder has no tokenizer files")
    if len(fields.tokens) > MAX_TOKENS:
        raise InvalidRequest("tokens", f"there are more than {MAX_TOKENS}; split the request")
    check_ids("tokens", fields.tokens, model)
    text = bytearray()
    for first in range(0, len(fields.tokens), _IDS_AT_ONCE):
        text += b"".join([model.vocabulary.bytes_of(token) for token in fields.tokens[first : first + _IDS_AT_ONCE]])
        if len(text) > MAX_TEXT_BYTES:
            raise InvalidRequest(
                "tokens", f"their text is longer than {MAX_TEXT_BYTES // 2**20} MiB; split the request"
            )
    return {"prompt": text.decode(errors="replace")}
