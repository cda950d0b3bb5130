"""Selection of locations by score, with operators that can be exported to ONNX."""

import torch
from torch import Tensor

_THRESHOLD_BITS = 16
_MAX_CENTER_DISTANCE = 0.8  # for one object, in standard deviations of its point set


def select_rows_above(values: Tensor, threshold: float | Tensor) -> Tensor:
    """Return the indices of (N,) `values` over `threshold`, and 0, so the result is never empty."""
    is_first = torch.arange(values.shape[0], device=values.device) == 0
    rows = ((values > threshold) | is_first).nonzero()[:, 0]
    torch._check(rows.shape[0] > 0)  # `torch.export` cannot infer this.
    return rows


def select_top_rows(values: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest (N,) `values` in [0, 1], padded with N - 1.

    Some ONNX runtimes cannot sort, so one bisection finds the threshold and another the rows.
    """
    threshold, last = values.new_ones(1), values.shape[0] - 1
    for bit in range(1, _THRESHOLD_BITS + 1):
        lower = threshold - 0.5**bit
        count_above = (values > lower).float().sum(0, keepdim=True)
        threshold = torch.where(count_above <= count, lower, threshold)
    cumulative_count = (values > threshold).float().cumsum(-1)
    ranks = torch.arange(count, device=values.device)
    rows = torch.zeros_like(ranks)
    for bit in reversed(range(values.shape[0].bit_length())):
        probe = (rows + (2**bit - 1)).clamp(max=last)
        rows = torch.where(cumulative_count[probe] <= ranks, probe + 1, rows)
    return rows.clamp(max=last)


def find_peaks(scores: Tensor, points: Tensor, neighbors: Tensor) -> Tensor:
    """Return (R,) whether each location outscores its neighbors that predict the same object.

    Args:
        scores, points: (R,) and (R, K, 2).
        neighbors: (9, R) from `Grid.find_neighbors`.
    """
    x, y = points.permute(2, 1, 0)  # (K, R)
    center_x, center_y = x.mean(0), y.mean(0)
    x, y = x - center_x, y - center_y
    xx, xy, yy = (x * x).mean(0), (x * y).mean(0), (y * y).mean(0)
    others = neighbors.clamp(min=0)
    dx, dy = center_x[others] - center_x, center_y[others] - center_y
    # The Mahalanobis distance separates adjacent elongated objects, such as parked cars.
    distance = dx * dx * yy - 2 * dx * dy * xy + dy * dy * xx
    is_same_object = distance < _MAX_CENTER_DISTANCE**2 * (xx * yy - xy * xy)
    return (scores[others] * (is_same_object & (neighbors >= 0))).amax(0) <= scores
