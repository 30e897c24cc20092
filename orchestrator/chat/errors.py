"""This module defines the errors with which any field of a request is refused."""


class InvalidRequest(Exception):
    """Something in a request cannot be used. `param` is its path, such as `messages[2].content`."""

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"{param}: {reason}")
        self.param = param


class ContextOverflow(InvalidRequest):
    """A prompt leaves no room for an answer. Agents know the first sentence by heart, and compact their history."""

    def __init__(self, param: str, tokens: int, limit: int, remedy: str = "raise max_seq_len") -> None:
        super().__init__(
            param,
            f"This model's maximum context length is {limit} tokens. However, your request has {tokens} input tokens, "
            f"which leaves no room for an answer; shorten it or {remedy}",
        )
        self.tokens = tokens
        self.limit = limit
