"""The golden images, and requests that hold images."""

import base64
import hashlib
import io
import json

import numpy as np

from kimi_launch.workers.messages import Image, Pixels
from tests.support.golden import FIXTURES
from tests.support.workers.engines import greedy

PAD = 277
SIDE = 28
FOLDER = FIXTURES / "golden" / "mini-k3"
(TWO_IMAGES,) = (case for case in json.loads((FOLDER / "cases.json").read_text()) if case["name"] == "two_images")


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def encoded(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def golden_pixels():
    import pytest

    pillow = pytest.importorskip("PIL.Image")  # a bare GPU box has none
    arrays = [np.asarray(pillow.open(FOLDER / name)) for name in TWO_IMAGES["images"]]
    return [as_pixels(np.pad(a, [(0, -a.shape[0] % SIDE), (0, -a.shape[1] % SIDE), (0, 0)])) for a in arrays]


def as_pixels(rgb):
    return Pixels(rgb.tobytes(), rgb.shape[1], rgb.shape[0])


def noise(seed, across, down):
    return as_pixels(np.random.default_rng(seed).integers(0, 256, (down * SIDE, across * SIDE, 3), np.uint8))


def with_images(request_id, prompt, pictures, max_tokens=16, **fields):
    """A greedy request in which each pad of `prompt` has become the next picture's tokens."""
    token_ids, images, pictures = [], [], iter(pictures)
    for token_id in prompt:
        length = 1
        if token_id == PAD:
            pixels = next(pictures)
            length = pixels.width * pixels.height // SIDE**2
            images.append(Image(hashlib.sha256(pixels.rgb).hexdigest(), len(token_ids), length, pixels))
        token_ids += [token_id] * length
    return greedy(request_id, token_ids, max_tokens, images=tuple(images), **fields)
