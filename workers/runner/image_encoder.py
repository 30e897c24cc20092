"""A rank's side of the encoder cache runs the vision tower where a plan says so, and gathers the step's embeddings."""

from collections.abc import Sequence

import numpy as np
import torch

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.messages import Pixels
from kimi_launch.workers.model.forward_batch import ImageRows
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.step import Prefill


class ImageEncoder:
    """The image encoder fills the buffer of image features whose rows the scheduler's `EncoderCache` allots."""

    def __init__(self, model: KimiModel) -> None:
        self.encoded = 0
        self._tower = model.tower
        self._cache = model.image_features

    def rows(self, prefills: Sequence[Prefill], first_row: int) -> ImageRows:
        """Returns the image embeddings of prefills that follow each other in the batch from `first_row` on."""
        cache, rows = self._cache, list[int]()
        features = cache.new_empty(sum(part.length for each in prefills for part in each.images), cache.shape[1])
        for prefill in prefills:
            for part in prefill.images:
                if part.encode:
                    self._encode(*part.encode)
                features.narrow(0, len(rows), part.length).copy_(cache.narrow(0, part.source, part.length))
                rows += range(first_row + part.row, first_row + part.row + part.length)
            first_row += len(prefill.token_ids)
        return ImageRows(upload(rows, torch.int64, cache.device), features)

    def _encode(self, pixels: Pixels, first_cache_row: int) -> None:
        assert self._tower, "the sender checks that the model takes images"
        rgb = np.frombuffer(pixels.rgb, np.uint8).reshape(pixels.height, pixels.width, 3)
        mean, std = upload([pixels.mean, pixels.std], torch.float32, self._cache.device)
        self._tower(upload(rgb, torch.uint8, self._cache.device), mean, std, out=self._cache[first_cache_row:])
        self.encoded += 1
