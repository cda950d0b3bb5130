"""Mosaics (Bochkovskiy et al., 2020): four small crops cover more classes than one large crop."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances

from fred.structures.sample import Sample

from .mapper import TileMapper


class MosaicMapper:
    """Maps like `mapper`, but combines a fraction of the tiles with three others, at half size.

    Args:
        mapper: must have a `crop_size`.
        weights: (T,) the sampling weights of `tiles` for the other three crops.
    """

    def __init__(
        self, mapper: TileMapper, tiles: Sequence[Sample], weights: np.ndarray, probability: float
    ) -> None:
        self.mapper, self.tiles, self.probability = mapper, tiles, probability
        self._cumulative = weights.cumsum()

    def __call__(self, tile: Sample) -> dict[str, Any]:
        if np.random.random() >= self.probability:
            return self.mapper(tile)
        size = self.mapper.crop_size
        assert size is not None
        side = (size + 1) // 2
        draws = np.random.uniform(0, self._cumulative[-1], 3)
        tiles = tile, *(self.tiles[i] for i in self._cumulative.searchsorted(draws, "right"))
        crops = [self.mapper.crop(t, side) for t in tiles]
        dtype = torch.float32 if any(p.is_floating_point() for p, _ in crops) else torch.uint8
        image = torch.empty(size, size, len(crops[0][0]), dtype=dtype).permute(2, 0, 1)
        instances = []
        origins = itertools.product((0, size - side), repeat=2)
        for (pixels, objects), (x, y) in zip(crops, origins, strict=True):
            image.numpy()[:, y : y + side, x : x + side] = pixels.numpy()
            shifted = replace(objects, corners=objects.corners + (x, y), size=(size, size))
            instances.append(self.mapper.make_instances(shifted))
        return {"image": image, "instances": Instances.cat(instances)}
