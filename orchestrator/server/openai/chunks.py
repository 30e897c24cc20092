"""This module holds what the replies of completions and chat completions share: their heading, usage and stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from kimi_launch.orchestrator.server.errors import as_api_error
from kimi_launch.orchestrator.server.json_pieces import encode_pieces, template
from kimi_launch.orchestrator.server.streaming import Json, encode_json

_EVENT = b"data: %b\n\n"
_DONE = _EVENT % b"[DONE]"


class ChunkStream(ABC):
    """A chunk stream is a `Reply`'s stream in OpenAI's first form, whose events have no names and end in `[DONE]`."""

    __slots__ = ()

    @abstractmethod
    def chunks(self, index: int) -> Iterable[Json]:
        """Returns the chunks for what that choice has gathered since the last call."""

    @abstractmethod
    def closing_chunks(self) -> list[Json]: ...

    def opening(self) -> bytes:
        return b""

    def pieces(self, index: int) -> Iterator[bytes]:
        for chunk in self.chunks(index):
            yield from encode_pieces(chunk, _EVENT)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self) -> bytes:
        return _events(self.closing_chunks()) + _DONE

    def failure(self, error: Exception, request_id: str) -> bytes:
        return _events([as_api_error(error).body(request_id)]) + _DONE


def chunk_template(chunk: Json) -> bytes:
    return template(_events([chunk]))


def heading(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join([_EVENT % encode_json(chunk) for chunk in chunks])
