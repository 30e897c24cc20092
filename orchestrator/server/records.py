"""This module gives each request its id, and the record in which the server notes what became of it."""

import re
import secrets
from collections import Counter
from collections.abc import Sequence

from starlette.types import Scope

from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.server.errors import as_api_error
from kimi_launch.orchestrator.server.generation import Choice

# These need no escaping in a header, in JSON or in a terminal. Any other id is replaced, since it only labels.
_CLIENT_ID = re.compile(rb"[A-Za-z0-9._:/=+@-]{1,128}")


def record_of(scope: Scope) -> RequestRecord:
    """Returns the request's record, which the first call makes."""
    state = scope.setdefault("state", {})
    if "record" not in state:
        headers = dict(scope.get("headers", ()))
        given = headers.get(b"x-request-id", b"")
        state["record"] = RequestRecord(
            request_id=given.decode() if _CLIENT_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}",
            traceparent=headers.get(b"traceparent", b"").decode("latin-1"),
        )
    record: RequestRecord = state["record"]
    return record


def note_failure(record: RequestRecord, error: Exception) -> None:
    """Leaves out the message and all of `param` but the field's name, since both may quote the request."""
    if record.client_left:  # The failure is then only that nobody is there.
        return
    failure = as_api_error(error)
    record.error_status, record.error_code = failure.status, failure.code
    record.error_param = failure.param and re.split(r"[.\[]", failure.param)[0]


def note_choices(record: RequestRecord, choices: Sequence[Choice]) -> None:
    """Counts tokens as a reply's `usage` does: each prompt once, for its first answer."""
    firsts = [choice for choice in choices if choice.request.sampling.choice == 0]
    record.prompt_tokens = sum(len(choice.request.prompt) for choice in firsts)
    record.cached_tokens = sum(choice.cached_tokens for choice in firsts)
    record.output_tokens = sum(choice.completion_tokens for choice in choices)
    unfinished = "abort" if record.client_left else "error"
    record.finish_reasons = Counter(choice.finish_reason or unfinished for choice in choices)
