"""Conversion of a list of images to the network's input: one batch of normalized canvases."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fred.inference.canvas import compute_canvas_size, compute_image_origin


def build_canvases(
    images: Sequence[Tensor], mean: Tensor, std: Tensor, stride: int
) -> tuple[Tensor, Tensor]:
    """Normalize (C, H, W) images by (C, 1, 1) statistics, and center them on canvases of one size.

    Returns:
        (N, C, H', W') channels-last canvases and (N, 2) image origins, on the device of `mean`.
    """
    sizes = [image.shape[1:] for image in images]
    canvas = compute_canvas_size([max(side) for side in zip(*sizes, strict=True)], stride)
    parts = []
    # Consecutive images of one size and dtype share their kernel launches.
    for _, group in itertools.groupby(images, lambda image: (image.shape, image.dtype)):
        pixels = [image.to(mean.device, non_blocking=True).permute(1, 2, 0) for image in group]
        parts.append(_center_images(_normalize_images(torch.stack(pixels), mean, std), canvas))
    batch = torch.cat(parts) if len(parts) > 1 else parts[0]
    origins = torch.tensor([compute_image_origin(size, canvas) for size in sizes])
    return batch.permute(0, 3, 1, 2), origins.to(mean.device, non_blocking=True)


def _normalize_images(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Normalize (N, H, W, C) images. Rows are flattened, because short loops are slow."""
    width, channels = images.shape[2:]
    if channels != len(mean):
        raise ValueError(f"expected {len(mean)} image channels, got {channels}")
    mean, std = (value.flatten().repeat(width) for value in (mean, std))
    rows = torch.addcmul(-mean / std, images.flatten(2).to(mean.dtype), 1 / std)
    return rows.unflatten(2, (width, channels))


def _center_images(images: Tensor, canvas: tuple[int, int]) -> Tensor:
    """Center (N, H, W, C) images on zeros. An even side moves by half a pixel, by averaging."""
    height, width = images.shape[1:3]
    columns, rows = map(math.ceil, compute_image_origin((height, width), canvas))
    images = F.pad(images, (0, 0, columns, columns, rows, rows))
    if height % 2 == 0:
        images = (images[:, 1:] + images[:, :-1]).mul_(0.5)
    if width % 2 == 0:
        images = (images[:, :, 1:] + images[:, :, :-1]).mul_(0.5)
    return images
