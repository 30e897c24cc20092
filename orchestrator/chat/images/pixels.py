"""This module turns an image file into the pixels that the vision tower sees.

Pillow and numpy let go of the GIL for the long parts.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from kimi_launch.orchestrator.chat.images.options import ImageOptions
from kimi_launch.orchestrator.chat.images.sources import BadImage

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 80_000_000  # below the size at which Pillow starts to warn
MAX_SIDE = 65535  # JPEG's own limit; a row's pointer and filter weights would otherwise outweigh a thin image
_BAND_ROWS = 128  # blended at a time, in floats

_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"

# What Pillow says of a caller's file is the caller's business, and gets a 400 if it matters.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # editors save colour profiles and histories far above the default megabyte
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


def open_image(data: bytes) -> Image.Image:
    """Reads the header only."""
    with _refusing_damage():
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise BadImage(f"the image is {image.width}x{image.height}, which is too many pixels; {_TOO_LARGE}")
    return image


def decode(image: Image.Image) -> Image.Image:
    """Returns the first frame, upright, as RGB or RGBA."""
    with _refusing_damage():
        image.load()
        turn = _upright_turn(image)
        if image.mode.startswith("I"):
            image = _eight_bit(image)
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        return image if turn is None else image.transpose(turn)


def prepare(image: Image.Image, options: ImageOptions) -> np.ndarray:
    """Returns uint8 [height, width, 3]: resized, laid over the chessboard, and padded with black to whole tokens."""
    across, down = options.token_grid(*image.size)
    width, height = options.resized(*image.size)
    if (width, height) != image.size:
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    padded = np.zeros((down * options.token_side, across * options.token_side, 3), np.uint8)
    for top in range(0, height, _BAND_ROWS):
        band = np.asarray(image.crop((0, top, width, min(top + _BAND_ROWS, height))))
        padded[top : top + len(band), :width] = _over_chessboard(band, top, options) if image.mode == "RGBA" else band
    return padded


def _over_chessboard(rgba: np.ndarray, top: int, options: ImageOptions) -> np.ndarray:
    """Blends in FP32. The caller rounds the result down."""
    rows, columns = np.ogrid[top : top + rgba.shape[0], : rgba.shape[1]]
    board = np.array(options.shades, np.uint8)[(rows // options.square_side + columns // options.square_side) % 2]
    alpha = rgba[..., 3:].astype(np.float32) / 255
    blended: np.ndarray = alpha * rgba[..., :3] + (1 - alpha) * board[..., None]
    return blended


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose EXIF block is damaged, so it is ordinary input
        return None


def _eight_bit(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey at 255, which turns nearly all of it white."""
    values = np.asarray(grey)
    image = Image.fromarray((values >> 8).astype(np.uint8))
    if (clear := grey.info.get("transparency")) is not None:
        image.putalpha(Image.fromarray(np.where(values == clear, np.uint8(0), np.uint8(255))))
    return image


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImage(f"the data is damaged, or not an image in one of these formats: {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadImage(f"the image has too many pixels; {_TOO_LARGE}") from None
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types
        raise BadImage(f"the image is damaged or cut off ({str(error)[:100] or type(error).__name__})") from None
