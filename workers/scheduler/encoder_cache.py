"""The encoder cache knows which images' features the ranks hold, and where.

They lie in one fixed buffer, each new image after the last and over the oldest. So an image that spans several chunks,
or that several requests share, is sent and encoded once, and a request that ends leaves nothing to free.
"""

from kimi_launch.workers.messages import Request
from kimi_launch.workers.step import ImagePart


class EncoderCache:
    """The encoder cache keeps the books of the ranks' ring buffer of image features."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._next = 0  # the row after the newest image
        # The key has the cache salt, since how quickly an answer starts must not tell what another salt has sent.
        self._held: dict[tuple[str, str | None], range] = {}

    def parts(self, request: Request, start: int, end: int) -> tuple[ImagePart, ...]:
        """Returns the image rows of the chunk from `start` to `end`. The ranks must then run that chunk."""
        parts = []
        for image in request.images:
            first, stop = max(start, image.start), min(end, image.start + image.length)
            if first >= stop or image.pixels is None:
                continue
            key = image.id, request.cache_salt
            encode = None if key in self._held else (image.pixels, self._place(key, image.length))
            parts.append(ImagePart(first - start, stop - first, self._held[key][first - image.start], encode))
        return tuple(parts)

    def _place(self, key: tuple[str, str | None], length: int) -> int:
        """Takes rows for an image, evicts the images that lay there, and returns the first row."""
        assert length <= self._rows, "the sender checks an image's size"
        start = self._next if self._next + length <= self._rows else 0
        self._next = stop = start + length
        self._held = {other: rows for other, rows in self._held.items() if rows.stop <= start or stop <= rows.start}
        self._held[key] = range(start, stop)
        return start
