"""This module answers `POST /tokenize` and `POST /detokenize`, in vLLM's shapes."""

from array import array

from msgspec import Struct

from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest
from kimi_launch.orchestrator.server.body import parse_object
from kimi_launch.orchestrator.server.fields import Count, check_ids, check_model
from kimi_launch.orchestrator.server.json_pieces import id_array, json_array, long_string, spans
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import Json
from kimi_launch.orchestrator.server.validation import typed_fields
from kimi_launch.orchestrator.tokenizer.detokenizer import text_parts

MAX_TOKENS = 2**21  # above any max_seq_len, so that a client can learn by how much a prompt is too long
MAX_TEXT_BYTES = 2**26
_IDS_AT_ONCE = 65536  # packed in one call, which holds the GIL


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
    ids, labels = prompt.token_ids, None
    if fields.return_token_strs:
        labels = json_array(len(ids), lambda span: list(map(model.vocabulary.label, ids[span])))
    return {"count": len(ids), "max_model_len": model.max_seq_len, "tokens": id_array(ids), "token_strs": labels}


def detokenize(body: bytes, model: ServedModel) -> Json:
    fields = typed_fields(parse_object(body), _DetokenizeFields)
    check_model(fields.model, model)
    if model.tokenizer is None:
        raise InvalidRequest("tokens", "this model's folder has no tokenizer files")
    if len(fields.tokens) > MAX_TOKENS:
        raise InvalidRequest("tokens", f"there are more than {MAX_TOKENS}; split the request")
    check_ids("tokens", fields.tokens, model)
    ids = _packed(fields.tokens)
    if sum(len(model.vocabulary.bytes_of(token)) for token in ids) > MAX_TEXT_BYTES:
        raise InvalidRequest("tokens", f"their text is longer than {MAX_TEXT_BYTES // 2**20} MiB; split the request")
    return {"prompt": long_string(text_parts(ids, model.vocabulary, skip_special=False))}


def _packed(token_ids: list[int]) -> "array[int]":
    """A reply holds its ids until the client has read it, and a list takes ten times the memory."""
    packed = array("i")
    for span in spans(len(token_ids), _IDS_AT_ONCE):
        packed.fromlist(token_ids[span])
    return packed
