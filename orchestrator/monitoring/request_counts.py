"""This module counts finished HTTP requests by their status, and their tokens by API key."""

from collections import Counter

from kimi_launch.orchestrator.monitoring.request_record import RequestRecord

MAX_KEY_NAMES = 1024  # Keys come and go while the server runs, and each name costs Prometheus three series.
NO_KEY, OTHER_KEYS = "(none)", "(other)"


class RequestCounts:
    """These counts run from the launch. No label comes from a client, so their number is bounded."""

    def __init__(self) -> None:
        self.by_status = Counter[tuple[str, str, int | None]]()  # by route, method and status
        self.failed = Counter[int]()  # by the status of the error
        self.tokens: dict[str, Counter[str]] = {}  # by the key's name, and then by kind

    def add(self, record: RequestRecord) -> None:
        self.by_status[record.route, record.method, record.status] += 1
        if record.error_status is not None:
            self.failed[record.error_status] += 1
        if record.queue_s is None:  # None of its prompts was prefilled.
            return
        name = record.key_name or NO_KEY
        if name not in self.tokens and len(self.tokens) >= MAX_KEY_NAMES:
            name = OTHER_KEYS
        tokens = self.tokens.setdefault(name, Counter())
        tokens.update(prompt=record.prompt_tokens, cached=record.cached_tokens, output=record.output_tokens)
