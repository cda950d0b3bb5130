"""All levels of a batch as one table of rows, and bilinear sampling from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels


class Grid(NamedTuple):
    """The layout of one image's M rows on its L levels. Row r of a batch is location r % M."""

    level_sizes: Tensor  # (L, 2) width and height, in cells
    level_starts: Tensor  # (L,) first row
    level_strides: Tensor  # (L,) pixels per cell
    levels: Tensor  # (M,)
    cells: Tensor  # (M, 2) column and row on the level
    length: int  # M

    @staticmethod
    def from_maps(maps: Sequence[Tensor], strides: Sequence[int]) -> "Grid":
        """Describe a pyramid of (N, C, H, W) maps."""
        device = maps[0].device
        levels, cells = [], []
        for level, features in enumerate(maps):
            height, width = features.shape[-2:]
            index = torch.arange(height * width, device=device)
            levels.append(torch.full_like(index, level))
            cells.append(torch.stack([index % width, index // width], 1))
        sizes = torch.stack([level[-1] + 1 for level in cells])
        counts = sizes[:, 0] * sizes[:, 1]
        # `torch.full` avoids a host-to-device copy.
        level_strides = torch.cat([torch.full((1,), float(s), device=device) for s in strides])
        starts, table = counts.cumsum(0) - counts, torch.cat(cells)
        return Grid(sizes, starts, level_strides, torch.cat(levels), table, table.shape[0])

    def get_levels(self, rows: Tensor) -> Tensor:
        return self.levels[rows % self.length]

    def get_strides(self, rows: Tensor) -> Tensor:
        return self.level_strides[self.get_levels(rows)]

    def find_neighbors(self, rows: Tensor, row_count: int) -> Tensor:
        """Return (9, R) indices into `rows` of each row's 3 x 3 neighbors, or -1 if absent.

        Args:
            row_count: the number of rows in the batch.
        """
        steps = torch.arange(9, device=rows.device)[:, None]
        right, down = steps % 3 - 1, steps // 3 - 1
        x, y = self.cells[rows % self.length].unbind(1)
        width, height = self.level_sizes[self.get_levels(rows)].unbind(1)
        inside = (x + right >= 0) & (x + right < width) & (y + down >= 0) & (y + down < height)
        indices = rows.new_full((row_count + 1,), -1)  # the last is for cells outside the map
        indices = indices.scatter(0, rows, torch.arange(rows.shape[0], device=rows.device))
        return indices[torch.where(inside, rows + down * width + right, row_count)]

    def to_pixels(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Convert (R, K, 2) offsets in cells from (R,) rows to pixels of the network's input."""
        cells = self.cells[rows % self.length][:, None] + offsets
        return cells * self.get_strides(rows)[:, None, None] + 0.5


def to_rows(maps: Sequence[Tensor]) -> Tensor:
    """Flatten a pyramid of (N, C, H, W) maps to (N M, C) rows."""
    levels = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps]
    return (torch.cat(levels, 1) if len(levels) > 1 else levels[0]).flatten(0, 1)


def _compute_axis_taps(position: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the index and weight of the two nearest cells on one axis, with weight 0 outside."""
    low = position.detach().floor()
    fraction = position - low
    last, taps = (size - 1).to(low.dtype), []
    for cell, weight in ((low, 1 - fraction), (low + 1, fraction)):
        inside = torch.minimum(cell.nan_to_num().clamp_(min=0), last)
        taps.append((inside.int(), weight * (1 - (inside - cell).abs_()).clamp_(min=0)))
    return taps


def sample_rows(
    table: Tensor, grid: Grid, rows: Tensor, offsets: Tensor, gains: Tensor | None = None
) -> Tensor:
    """Sample features bilinearly at offsets from `rows`, on each row's level, with zero padding.

    Args:
        table: (N M, C) rows.
        rows: (R,) the locations.
        offsets: (R, K, 2) in cells.
        gains: (R, K) factors for the samples.

    Returns:
        (R, K, C).
    """
    location = rows % grid.length
    level = grid.levels[location]
    start = (rows - location + grid.level_starts[level]).int()
    x, y = offsets.permute(2, 1, 0).contiguous() + grid.cells.T[:, None, location]
    scale = 1 if gains is None else gains.T.contiguous().to(x.dtype)
    width, height = grid.level_sizes.T.int()[:, level]
    return _interpolate_rows(table, _compute_taps(start, width, height, x, y, scale))


def sample_maps(
    maps: Sequence[Tensor], image_indices: Tensor, levels: Tensor, x: Tensor, y: Tensor
) -> Tensor:
    """Sample like `sample_rows`, but without a `Grid`, which is slow to build for large maps.

    Args:
        maps: (N, C, H, W) for each level.
        image_indices, levels: (R,) the image and the level of each set of points.
        x, y: (K, R) in cells.
    """
    # `new_full` avoids a host-to-device copy.
    sides = [[levels.new_full((), m.shape[axis]) for m in maps] for axis in (3, 2)]
    sizes = torch.stack([torch.stack(side) for side in sides])
    counts = sizes[0] * sizes[1]
    start = image_indices * counts.sum() + (counts.cumsum(0) - counts)[levels]
    width, height = sizes.int()[:, levels]
    return _interpolate_rows(to_rows(maps), _compute_taps(start.int(), width, height, x, y))


def _compute_taps(
    start: Tensor, width: Tensor, height: Tensor, x: Tensor, y: Tensor, scale: Tensor | int = 1
) -> list[tuple[Tensor, Tensor]]:
    """Return the index and weight of the four cells around each point."""
    xs, ys = _compute_axis_taps(x, width), _compute_axis_taps(y, height)
    ys = [(start + row * width, weight * scale) for row, weight in ys]
    return [(row + column, wy * wx) for row, wy in ys for column, wx in xs]


def _interpolate_rows(table: Tensor, taps: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return (R, K, C) samples. The taps are (K, R), so that operations vectorize along R."""
    if kernels.is_enabled:
        index, weights = map(torch.stack, zip(*taps, strict=True))
        return torch.ops.fred.interpolate_rows(table, index.int(), weights.float())
    taps = [(index, weight.to(table.dtype)) for index, weight in taps]
    if table.is_cuda or torch.compiler.is_compiling():
        first_tap, *others = (F.embedding(i.T, table) * weight.T[..., None] for i, weight in taps)
        return sum(others, first_tap)
    # On the CPU, this one kernel gathers and sums several times as fast.
    index, weights = (
        torch.stack(part, 1).flatten(0, 1).T.reshape(-1, 4) for part in zip(*taps, strict=True)
    )
    samples = F.embedding_bag(index, table, mode="sum", per_sample_weights=weights)
    return samples.unflatten(0, taps[0][0].shape[::-1])
