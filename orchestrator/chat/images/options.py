"""This module reads how a checkpoint wants its images prepared, from `media_proc_cfg` in `preprocessor_config.json`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kimi_launch.workers.spec.config_file import ConfigSection, read_json_object
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import VisionConfig

# K3's values stand in for what a folder leaves out. One that serves random weights may have no such file at all.
_PUBLISHED: dict[str, Any] = {
    "in_patch_limit": 65536,
    "patch_limit_on_one_side": 512,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "transparent_bg_config": {},
}
_PUBLISHED_BOARD = {
    "chessboard_square_size": 8,
    "chessboard_square_on_top_left": True,
    "chessboard_white_value": 255,
    "chessboard_gray_value": 180,
}


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """These options say how an image is resized, padded and normalised."""

    patch: int  # pixels, as are the other sides
    token_side: int
    max_patches: int
    max_side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    square_side: int  # of the chessboard behind a transparent image
    shades: tuple[int, int]  # its top left square's, and the next one's

    def resized(self, width: int, height: int) -> tuple[int, int]:
        patches = max(1, width // self.patch) * max(1, height // self.patch)
        scale = min(1.0, math.sqrt(self.max_patches / patches), self.max_side / width, self.max_side / height)
        return max(1, int(width * scale)), max(1, int(height * scale))

    def token_grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the tokens across and down, for an image of this size before resizing."""
        width, height = self.resized(width, height)
        return -(-width // self.token_side), -(-height // self.token_side)


def read_image_options(folder: Path, vision: VisionConfig) -> ImageOptions:
    path = folder / "preprocessor_config.json"
    top = ConfigSection(read_json_object(path) if path.exists() else {"media_proc_cfg": {}})
    try:
        return _parse(_with_defaults(top.section("media_proc_cfg"), _PUBLISHED), vision)
    except LaunchError as error:
        raise LaunchError(f"{path}: {error}") from None


def _parse(media: ConfigSection, vision: VisionConfig) -> ImageOptions:
    board = _with_defaults(media.section("transparent_bg_config"), _PUBLISHED_BOARD)
    for key, size in (("patch_size", vision.patch_size), ("merge_kernel_size", vision.merge_kernel_size)):
        if media.optional_size(key) not in (None, size):
            raise media.wrong(key, f"{size}, as in config.json")
    for section, key, ours in (
        (media, "fixed_output_tokens", None),
        (media, "transparent_bg_fill_stage", "after_resize"),
        (board, "pattern", "chessboard"),
    ):
        if section.has(key) and section.values[key] != ours:
            raise section.unsupported(key, "another way of preparing images")
    white, grey = _shade(board, "chessboard_white_value"), _shade(board, "chessboard_gray_value")
    return ImageOptions(
        patch=vision.patch_size,
        token_side=vision.token_side,
        max_patches=media.size("in_patch_limit"),
        max_side=media.size("patch_limit_on_one_side") * vision.patch_size,
        mean=_channels(media, "image_mean", above=-math.inf),
        std=_channels(media, "image_std", above=0),
        square_side=board.size("chessboard_square_size"),
        shades=(white, grey) if board.flag("chessboard_square_on_top_left") else (grey, white),
    )


def _with_defaults(section: ConfigSection, defaults: dict[str, Any]) -> ConfigSection:
    return ConfigSection(
        defaults | {key: section.values[key] for key in section.values if section.has(key)}, section.path
    )


def _shade(board: ConfigSection, key: str) -> int:
    if (shade := board.size(key, least=0)) > 255:
        raise board.wrong(key, "at most 255")
    return shade


def _channels(media: ConfigSection, key: str, *, above: float) -> tuple[float, ...]:
    match media.values[key]:
        case [_, _, _] as values if all(type(value) in (int, float) and above < value < 2**31 for value in values):
            return tuple(map(float, values))
    raise media.wrong(key, "three numbers" if above else "three numbers above 0")
