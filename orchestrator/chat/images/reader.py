"""This module reads a request's images, and prepares them for the ranks."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.images.options import ImageOptions, read_image_options
from kimi_launch.orchestrator.chat.images.pixels import decode, open_image, prepare
from kimi_launch.orchestrator.chat.images.sources import BadImage, image_bytes
from kimi_launch.workers.messages import Image, Pixels
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import image_rows
from kimi_launch.workers.spec.settings import EngineSettings

CONCURRENT_DECODES = 2  # a copy of the largest image takes 320 MB, and a decode makes several


@dataclass(frozen=True)
class PreparedImage:
    """A prepared image is ready for the vision tower, but has no position in a prompt yet."""

    id: str
    width: int  # upright, and before resizing
    height: int
    tokens: int
    pixels: Pixels | None  # An image for which the prompt has no room is only measured.

    def at(self, start: int) -> Image:
        """Returns the engine's image, with its first pad at this position of a prompt."""
        return Image(self.id, start, self.tokens, self.pixels)


class ImageReader:
    """The image reader is the multimodal processor: it fetches, decodes and resizes the images of all requests."""

    def __init__(self, options: ImageOptions, pad_id: int, largest_tokens: int, hosts: Sequence[str]) -> None:
        self.pad_id = pad_id
        self._options = options
        self._largest_tokens = largest_tokens
        self._hosts = tuple(hosts)
        self._decoding = threading.BoundedSemaphore(CONCURRENT_DECODES)

    def read(self, url: str, param: str, *, room: int) -> PreparedImage:
        """This blocks, so call it from a worker thread. `room` is how many tokens the prompt can still take."""
        try:
            data = image_bytes(url, self._hosts)
            with self._decoding:
                return self._prepare(data, room)
        except BadImage as error:
            raise InvalidRequest(param, str(error)) from None

    def _prepare(self, data: bytes, room: int) -> PreparedImage:
        options, image = self._options, open_image(data)
        across, down = options.token_grid(*image.size)  # turning it upright can only swap them
        if across * down > self._largest_tokens:
            raise BadImage(
                f"the {image.width}x{image.height} image takes {across * down:,} tokens, and there is room for "
                f"{self._largest_tokens:,}; send a smaller one"
            )
        if across * down > room:
            return PreparedImage("", image.width, image.height, across * down, None)
        image = decode(image)
        rgb = prepare(image, options)
        digest = hashlib.sha256(repr((astuple(options), rgb.shape)).encode())
        raw = b"".join(row.tobytes() for row in rgb)  # `join` lets go of the GIL, and one large `tobytes` does not
        digest.update(raw)
        pixels = Pixels(raw, rgb.shape[1], rgb.shape[0], options.mean, options.std)
        return PreparedImage(digest.hexdigest(), image.width, image.height, across * down, pixels)


def load_image_reader(folder: Path, settings: EngineSettings, hosts: Sequence[str]) -> ImageReader | None:
    """Returns None for a model with no vision tower."""
    if (vision := settings.model.vision) is None:
        return None
    if vision.media_placeholder_token_id >= settings.model.vocab_size:
        raise LaunchError(
            f"{folder / 'config.json'}: media_placeholder_token_id is {vision.media_placeholder_token_id}; "
            f"it must be below vocab_size, {settings.model.vocab_size}"
        )
    return ImageReader(
        read_image_options(folder, vision), vision.media_placeholder_token_id, image_rows(settings), hosts
    )
