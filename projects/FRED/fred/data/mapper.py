"""Maps a training tile to the model's input, with one random warp of its pixels and corners."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import shapely
import torch
from detectron2.structures import Instances, RotatedBoxes

from fred.geometry import (
    compute_heading_vectors,
    corners_to_boxes,
    fit_rectangles,
    roll_corners_to_heading,
)
from fred.imagery.resampling import warp_pixels
from fred.labels.tiling import HIGH_BIT_DEPTH_SCALE, crop_objects
from fred.structures.sample import TRUNCATED, Sample

from .cache import read_pixels

_MIN_SIDE = 1.0  # pixels; a thinner box is ignored, like a truncated one
_MIN_TILE_OVERLAP = 0.8  # the fraction of a crop's side that stays inside its tile
_ZOOM_RANGES = (1.6, 3.5), (0.33, 0.62)
_UNIT_SQUARE = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(kw_only=True)
class TileMapper:
    """Maps a `Sample` to {"image", "instances"}; `make_instances` lists the fields.

    An object with 70% or less in view is ignored: it is supervised as neither background nor box.

    Args:
        crop_size: the side of the output. None keeps the full tile.
        object_crops: the fraction of crops that contain a chosen object; the rest are uniform.
        scale_range: the bounds of the log-uniform scale.
        zoom: the fraction of crops whose scale is 1.6 to 3.5 or 0.33 to 0.62 instead, as for drone
            images and for very large objects.
        rotate: rotate by a uniformly random angle.
        flip: mirror half of the images.
        colour: brightness, contrast and saturation each change by up to this fraction.
        grey: the fraction of crops that are converted to grayscale.
    """

    class_names: Sequence[str]
    crop_size: int | None
    object_crops: float = 0.0
    scale_range: tuple[float, float] = (1.0, 1.0)
    zoom: float = 0.0
    rotate: bool = False
    flip: bool = False
    colour: float = 0.0
    grey: float = 0.0

    def __post_init__(self) -> None:
        low, high = self.scale_range
        self.scale_range = low, high  # NumPy is slow to read a ListConfig.

    def __call__(self, tile: Sample) -> dict[str, Any]:
        image, objects = self.crop(tile, self.crop_size)
        return {"image": image, "instances": self.make_instances(objects)}

    def crop(self, tile: Sample, side: int | None) -> tuple[torch.Tensor, Sample]:
        """Return the (C, H, W) pixels and the labels of a random `side` x `side` crop."""
        linear, shift, size = self._sample_warp(tile, side)
        image = self._jitter_colors(_warp_tile(read_pixels(tile), linear, shift, size))
        region = tile.area if tile.area is not None else shapely.box(0, 0, *tile.size)
        region = shapely.transform(region, lambda xy: xy @ linear.T + shift)
        warped = replace(tile, corners=tile.corners @ linear.T + shift)
        objects = crop_objects(warped, shapely.intersection(region, shapely.box(0, 0, *size)))
        objects = self._ignore_unlabeled_classes(replace(objects, size=size))
        return torch.from_numpy(image).permute(2, 0, 1), objects

    def make_instances(self, objects: Sample) -> Instances:
        """Convert a crop's labels to `Instances`. Override this to add `objects.extras`.

        The model reads `gt_corners` (rectangles that start at the label's first edge), `gt_kinds`,
        `gt_classes` and `gt_ignored`. `gt_boxes` are the same rectangles, for Detectron2's tools.
        """
        headings = compute_heading_vectors(objects.corners)
        corners = roll_corners_to_heading(fit_rectangles(objects.corners), headings)
        boxes = corners_to_boxes(corners)
        is_ignored = (objects.difficulty == TRUNCATED) | (boxes[:, 3] < _MIN_SIDE)
        ids = {name: index for index, name in enumerate(self.class_names)}
        return Instances(
            objects.size[::-1],
            gt_corners=torch.from_numpy(corners).float(),
            gt_boxes=RotatedBoxes(torch.from_numpy(boxes).float()),
            gt_kinds=torch.from_numpy(objects.label_types),
            gt_classes=torch.tensor([ids[name] for name in objects.classes], dtype=torch.int64),
            gt_ignored=torch.from_numpy(is_ignored),
        )

    def _ignore_unlabeled_classes(self, crop: Sample) -> Sample:
        """Add an ignored object that covers the crop, for each of its `unlabeled_classes`."""
        names = [name for name in crop.unlabeled_classes if name in self.class_names]
        if not names:
            return crop
        corners = np.tile(_UNIT_SQUARE * crop.size, (len(names), 1, 1))
        difficulty = np.full(len(names), TRUNCATED)
        return crop.append(Sample(crop.name, None, corners, np.array(names, object), difficulty))

    def _sample_warp(
        self, tile: Sample, side: int | None
    ) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
        """Sample the (2, 2) matrix and (2,) shift from tile to output, and the output size."""
        is_zoomed = self.zoom and np.random.random() < self.zoom
        scale_range = _ZOOM_RANGES[np.random.randint(2)] if is_zoomed else self.scale_range
        scale = math.exp(np.random.uniform(*np.log(scale_range)))
        angle = np.random.uniform(0, math.tau) if self.rotate else 0.0
        mirror = -1 if self.flip and np.random.random() < 0.5 else 1
        cos, sin = math.cos(angle), math.sin(angle)
        linear = scale * np.array([[cos * mirror, -sin], [sin * mirror, cos]])
        extent = np.array(tile.size, float)
        if side is None:
            size = np.round(extent * scale).clip(min=1)
            return linear, size / 2 - linear @ extent / 2, (int(size[0]), int(size[1]))

        # The crop stays mostly inside the tile, because padding costs as much as valid pixels.
        span = (extent - _MIN_TILE_OVERLAP * side / scale).clip(min=0)
        center = linear @ (extent / 2 + np.random.uniform(-0.5, 0.5, 2) * span)
        complete = np.flatnonzero(tile.difficulty != TRUNCATED)
        if len(complete) and np.random.random() < self.object_crops:
            # Sample the class first, so that frequent classes do not dominate rare ones.
            names = sorted(set(tile.classes[complete]))
            candidates = complete[tile.classes[complete] == names[np.random.randint(len(names))]]
            corners = tile.corners[candidates[np.random.randint(len(candidates))]] @ linear.T
            centroid, max_offset = corners.mean(0), (side - np.ptp(corners, axis=0)).clip(min=0) / 2
            center = np.linalg.solve(linear, centroid + np.random.uniform(-1, 1, 2) * max_offset)
            center = linear @ center.clip((extent - span) / 2, (extent + span) / 2)
            center = center.clip(centroid - max_offset, centroid + max_offset)
        elif tile.area is not None and 0 < tile.area.area < extent.prod() / 2:
            center = linear @ _sample_point(tile.area)  # The rest of the tile has the fill color.
        return linear, side / 2 - center, (side, side)

    def _jitter_colors(self, image: np.ndarray) -> np.ndarray:
        if not (self.colour or self.grey):
            return image
        brightness, contrast, saturation = 1 + np.random.uniform(-self.colour, self.colour, 3)
        if self.grey and np.random.random() < self.grey:
            saturation = 0
        channels = image.shape[2]
        matrix = saturation * np.eye(channels) + (1 - saturation) / channels
        matrix = brightness * contrast * matrix
        offset = brightness * (1 - contrast) * image[::4, ::4].mean()
        image = cv2.transform(image, np.column_stack([matrix, np.full(channels, offset)]))
        return image if image.dtype == np.uint8 else image.clip(0, 255)


def _sample_point(area: shapely.Geometry) -> np.ndarray:
    """Return a (2,) point in the bounds of one part of `area`, which is chosen by its size."""
    parts = shapely.get_parts(shapely.get_parts(area))
    sizes = shapely.area(parts)
    bounds = parts[np.random.choice(len(parts), p=sizes / sizes.sum())].bounds
    return np.random.uniform(bounds[:2], bounds[2:])


def _warp_tile(
    pixels: np.ndarray, linear: np.ndarray, shift: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Apply `warp_pixels` to a stored tile, reading only the window that the output covers."""
    bounds = (_UNIT_SQUARE * size - shift) @ np.linalg.inv(linear).T
    max_xy = np.array(pixels.shape[1::-1]) - 1
    left, top = (bounds.min(0) - 2).clip(0, max_xy).astype(int)
    right, bottom = (bounds.max(0) + 2).clip(0, max_xy).astype(int) + 1
    window = np.asarray(pixels[top:bottom, left:right])
    if window.dtype == np.uint16:
        window = window.astype(np.float32) / HIGH_BIT_DEPTH_SCALE
    return warp_pixels(window, linear, shift + linear @ (left, top), size)
