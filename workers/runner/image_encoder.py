"""A rank's side of the feature ring: runs the tower where a plan says so, and gathers the step's rows."""

from collections.abc import Sequence

import numpy as np
import torch

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.messages import Pixels
from kimi_launch.workers.model.forward_batch import ImageRows
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.step import Prefill


class ImageEncoder:
    def __init__(self, model: KimiModel) -> None:
        self.encoded = 0
        self._tower = model.tower
        self._ring = model.image_features

    def rows(self, prefills: Sequence[Prefill], first_row: int) -> ImageRows:
        """For prefills that follow each other in the batch from `first_row` on."""
        ring, rows = self._ring, list[int]()
        features = ring.new_empty(sum(part.length for each in prefills for part in each.images), ring.shape[1])
        for prefill in prefills:
            for part in prefill.images:
                if part.encode:
                    self._encode(*part.encode)
                features.narrow(0, len(rows), part.length).copy_(ring.narrow(0, part.source, part.length))
                rows += range(first_row + part.row, first_row + part.row + part.length)
            first_row += len(prefill.token_ids)
        return ImageRows(upload(rows, torch.int64, ring.device), features)

    def _encode(self, pixels: Pixels, place: int) -> None:
        assert self._tower, "the sender checks that the model takes images"
        rgb = np.frombuffer(pixels.rgb, np.uint8).reshape(pixels.height, pixels.width, 3)
        mean, std = upload([pixels.mean, pixels.std], torch.float32, self._ring.device)
        self._tower(upload(rgb, torch.uint8, self._ring.device), mean, std, out=self._ring[place:])
        self.encoded += 1
