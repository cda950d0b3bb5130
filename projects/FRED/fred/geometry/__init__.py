"""Batched plane geometry.

A point is (x, y) with y down, a polygon or point set is (..., K, 2), and a box is four corners.
Functions take NumPy arrays or PyTorch tensors, for which they are differentiable. The search for
pairs and NMS, whose sizes depend on the data, take NumPy arrays only.
"""

# ruff: noqa: F401
from .boxes import (
    blend_boxes,
    boxes_to_corners,
    canonicalize_corners,
    compute_long_axes,
    compute_rectangle_corners,
    compute_side_normals,
    compute_side_vectors,
    corners_to_boxes,
)
from .hull import compute_convex_hull, compute_min_area_rectangle
from .nms import apply_polygon_nms
from .overlap import (
    compute_convex_giou,
    compute_extent_overlap,
    compute_intersection_area,
    compute_paired_iou,
    compute_polygon_area,
    compute_polygon_iou,
)
from .pairs import compute_bounds, find_overlapping_pairs
from .rectangles import (
    compute_enclosing_corners,
    compute_heading_vectors,
    fit_rectangles,
    is_rotated,
    roll_corners_to_heading,
)
