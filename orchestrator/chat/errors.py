"""This module defines the error with which any field of a request is refused."""


class InvalidRequest(Exception):
    """Something in a request cannot be used. `param` is its path, such as `messages[2].content`."""

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"{param}: {reason}")
        self.param = param
