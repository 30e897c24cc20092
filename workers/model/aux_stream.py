"""Within a block, work that does not depend on the rest runs beside it on a second CUDA stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class AuxStream:
    """The auxiliary stream is forked from the current stream and joined to it again, which a CUDA graph can capture.

    Its inputs must be held until the join. Its results then need no `record_stream`, since it allocates again only
    after the next fork. Without a GPU, the work just runs where it stands.
    """

    def __init__(self, device: torch.device) -> None:
        # With priority, its few programs do not queue behind all those of a large kernel.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @contextmanager
    def fork(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
