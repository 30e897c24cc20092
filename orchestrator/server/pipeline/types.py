"""This module defines the types of field that the structs of all chat protocols use."""

from typing import Annotated, Any, Literal

from msgspec import Meta

NonEmpty = Annotated[str, Meta(min_length=1)]
RawObject = dict[Any, Any]  # It is kept as it was sent.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
