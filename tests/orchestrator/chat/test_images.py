"""Preparing images, against values that are worked out here."""

import base64
import json
import random
import re
import struct
import zlib
from urllib.parse import quote

import msgspec
import numpy as np
import pytest
from PIL import Image, ImageOps

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.images import sources
from kimi_launch.orchestrator.chat.images.reader import load_image_reader
from kimi_launch.workers import messages
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import MAX_IMAGE_TOKENS
from tests.support.golden import K3_SHAPES, MODELS
from tests.support.images import FOLDER, PAD, TWO_IMAGES, data_url, encoded, golden_pixels
from tests.support.workers.engines import settings_for

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")

SETTINGS = settings_for(max_seq_len=32768)
READER = load_image_reader(MODELS["mini-k3"], SETTINGS, [])
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8))
COLOUR = (200, 100, 50)


def read(data, reader=READER, room=10**6):
    return reader.read(data if isinstance(data, str) else data_url(data), "image", room=room)


def rgb(prepared):
    pixels = prepared.pixels
    return np.frombuffer(pixels.rgb, np.uint8).reshape(pixels.height, pixels.width, 3).astype(int)


def reader_with(folder, **options):
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": options}))
    return load_image_reader(folder, SETTINGS, [])


def png_header(width, height):
    """With no pixels behind it, so that decoding would call it damaged."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def cubic_weights(before, after):
    """Keys' kernel with a = -0.5, widened by the reduction."""
    x = np.abs(np.arange(before) + 0.5 - (np.arange(after)[:, None] + 0.5) * before / after) * after / before
    weights = np.where(x < 1, 1.5 * x**3 - 2.5 * x**2 + 1, np.where(x < 2, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2, 0))
    return weights / weights.sum(axis=1, keepdims=True)


def chessboard(height, width):
    return np.array([[[180 if (x // 8 + y // 8) % 2 else 255] * 3 for x in range(width)] for y in range(height)])


def test_the_golden_images():
    images = [read((FOLDER / name).read_bytes()) for name in TWO_IMAGES["images"]]
    assert [(image.width, image.height, image.tokens) for image in images] == [(112, 112, 16), (150, 61, 18)]
    assert [image.pixels for image in images] == golden_pixels()
    placed = images[1].at(5)
    assert (READER.pad_id, placed.start, placed.length) == (PAD, 5, 18)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(placed), type=messages.Image) == placed


def test_the_id_follows_the_pixels_their_shape_and_the_options(tmp_path):
    png = encoded(NOISE)
    assert re.fullmatch("[0-9a-f]{64}", read(png).id)
    assert read(png).id == read(encoded(NOISE, "BMP")).id == read(png, reader_with(tmp_path)).id
    changed = NOISE.copy()
    changed.putpixel((49, 29), (0, 0, 0))
    others = [encoded(each) for each in (changed, Image.new("RGB", (56, 28)), Image.new("RGB", (28, 56)))]
    scaled = read(png, reader_with(tmp_path, image_std=[1, 2, 3]))
    assert len({scaled.id, *(read(data).id for data in [png, *others])}) == 5
    assert scaled.pixels.std == (1, 2, 3)


@pytest.mark.parametrize(
    ("options", "size"), [({"in_patch_limit": 28}, (100, 60)), ({"patch_limit_on_one_side": 5}, (70, 42))]
)
def test_resizing_is_bicubic(options, size, tmp_path):
    """200 x 120 is 14 x 8 whole patches."""
    source = np.random.default_rng(1).integers(64, 192, (120, 200, 3), np.uint8)
    image, (width, height) = read(encoded(Image.fromarray(source)), reader_with(tmp_path, **options)), size
    expected = np.einsum("yh,hwc,xw->yxc", cubic_weights(120, height), source, cubic_weights(200, width), optimize=True)
    assert (image.width, image.height, image.tokens) == (200, 120, -(-width // 28) * -(-height // 28))
    assert np.abs(rgb(image)[:height, :width] - expected).max() < 1.1  # rounded after each of two passes
    assert not rgb(image)[height:].any()
    assert not rgb(image)[:, width:].any()


def test_every_size_fits_the_ranks_buffer():
    sides = [1, 13, *range(1700, 9000, 13), 65535]
    grids = (READER._options.token_grid(width, height) for width in sides for height in sides if width >= height)
    assert 16384 < max(across * down for across, down in grids) <= MAX_IMAGE_TOKENS
    assert [read(encoded(Image.new("L", size))).tokens for size in [(1, 1), (20000, 1)]] == [1, 256]


def test_transparency_is_laid_over_a_chessboard():
    source = np.random.default_rng(2).integers(0, 256, (150, 40, 4), np.uint8)
    alpha = source[..., 3:] / 255
    expected = alpha * source[..., :3] + (1 - alpha) * chessboard(150, 40)
    shortfall = expected - rgb(read(encoded(Image.fromarray(source))))[:150, :40]
    assert -1e-3 < shortfall.min() <= shortfall.max() < 1 + 1e-3  # rounded down


def test_the_chessboard_comes_after_resizing(tmp_path):
    image = read(encoded(Image.new("RGBA", (112, 112))), reader_with(tmp_path, patch_limit_on_one_side=2))
    assert (rgb(image) == chessboard(28, 28)).all()


@pytest.mark.parametrize(
    ("mode", "file_format", "options"),
    [
        ("LA", "PNG", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        *((mode, "PNG", {"transparency": 0}) for mode in ("P", "L", "I;16")),
        ("P", "GIF", {"transparency": 0}),
    ],
)
def test_every_kind_of_transparency(mode, file_format, options):
    assert (rgb(read(encoded(Image.new(mode, (28, 28)), file_format, **options))) == chessboard(28, 28)).all()


@pytest.mark.parametrize(
    ("image", "file_format", "expected"),
    [
        *((Image.new("RGB", (28, 28), COLOUR), name, COLOUR) for name in ("JPEG", "WEBP", "GIF", "BMP")),
        (Image.new("P", (28, 28), COLOUR), "PNG", COLOUR),
        (Image.new("CMYK", (28, 28), (55, 155, 205, 0)), "JPEG", COLOUR),
        (Image.new("L", (28, 28), 90), "JPEG", 90),
        (Image.new("1", (28, 28), 1), "PNG", 255),
        (Image.new("I;16", (28, 28), 90 * 257), "PNG", 90),
    ],
)
def test_formats_and_modes(image, file_format, expected):
    assert np.abs(rgb(read(encoded(image, file_format, quality=100))) - expected).max() <= 2


@pytest.mark.parametrize("file_format", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_gives_its_first_frame(file_format):
    first, second = Image.new("RGB", (28, 28), COLOUR), Image.new("RGB", (28, 28))
    data = encoded(first, file_format, save_all=True, append_images=[second], quality=100)
    assert np.abs(rgb(read(data)) - COLOUR).max() <= 2


@pytest.mark.parametrize("orientation", range(10))
def test_a_rotated_jpeg_is_turned_upright(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    NOISE.save(path := tmp_path / "photo.jpg", exif=exif)
    image = read(path.read_bytes())
    assert (image.width, image.height) == ((30, 50) if 5 <= orientation <= 8 else (50, 30))
    assert image.id == read(encoded(ImageOps.exif_transpose(Image.open(path)))).id


def test_damaged_exif_is_ignored():
    assert read(encoded(NOISE, "JPEG", exif=b"Exif\0\0nonsense")).id == read(encoded(NOISE, "JPEG")).id


@pytest.mark.parametrize("piece", [7, 2**18])
def test_data_urls_as_people_send_them(piece, monkeypatch):
    monkeypatch.setattr(sources, "_SLICE", piece)
    for data in (encoded(NOISE) + bytes(extra) for extra in range(3)):
        text = base64.b64encode(data).decode()
        for url in (
            f" DATA:IMAGE/JPEG;charset=utf-8;BASE64, {text}\n",
            f"data:;base64,{text.rstrip('=')}",
            "data:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
            "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
            "data:image/png;base64," + quote(text, safe=""),
        ):
            assert sources.image_bytes(url, []) == data


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "must be a data URL"),
        ("data:image/png,abcd", "must have the form"),
        *((f"data:image/png;base64,{text}", "not valid base64") for text in ("a", "ab!d", "abcé", "abc\ud800")),
        (b"", "not an image"),
        (b"<svg/>", "not an image"),
        (encoded(NOISE, "TIFF"), "PNG, JPEG, WEBP, GIF, BMP"),
        *((encoded(NOISE, name)[:-200], "damaged") for name in ("PNG", "JPEG", "WEBP", "GIF", "BMP")),
        *(
            (png_header(*size), "too many pixels")
            for size in [(9000, 9000), (10**4, 10**4), (10**6, 10**6), (1, 10**6)]
        ),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_refusals_name_the_field(source, reason):
    with pytest.raises(InvalidRequest, match=reason) as refusal:
        read(source, room=100)
    assert refusal.value.param == "image"


@pytest.mark.parametrize("file_format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_any_damage_is_read_or_refused(file_format):
    chance, whole = random.Random(0), encoded(NOISE, file_format)
    for _ in range(100):
        data = bytearray(whole)
        data[chance.randrange(64)] = chance.randrange(256)
        try:
            image = read(data, room=100)
        except InvalidRequest:
            continue
        assert image.tokens > 100 or len(image.pixels.rgb) == image.tokens * 28 * 28 * 3 > 0


def test_an_image_that_passes_the_room_is_counted_and_never_decoded():
    image = read(png_header(2800, 2800), room=100)
    assert (image.tokens, image.pixels) == (10_000, None)


@pytest.mark.parametrize(
    "options",
    [
        {"patch_size": 16},
        {"in_patch_limit": "many"},
        {"image_mean": [0.5]},
        {"image_std": [1, 0, 1]},
        {"fixed_output_tokens": 64},
        {"transparent_bg_config": {"chessboard_gray_value": 256}},
    ],
)
def test_a_damaged_preprocessor_config_stops_the_launch(options, tmp_path):
    with pytest.raises(LaunchError, match=rf"preprocessor_config\.json: media_proc_cfg\.{next(iter(options))}"):
        reader_with(tmp_path, **options)


def test_which_models_have_a_reader():
    assert load_image_reader(MODELS["mini-linear"], settings_for("mini-linear"), []) is None
    assert load_image_reader(K3_SHAPES, settings_for(K3_SHAPES), []).pad_id == 163605
