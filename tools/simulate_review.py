#!/usr/bin/env python
"""Edit an audit's GeoPackage as a reviewer would, from a polygon layer of all true objects."""

import argparse
from pathlib import Path

import numpy as np
import shapely
from pyogrio import raw

from fred.imagery.vector_layers import read_features

_MIN_IOU = 0.5
_MAX_CLICK_OFFSET = 0.1  # of the object's length


def match_boxes(
    boxes: np.ndarray, names: np.ndarray, gt_boxes: np.ndarray, gt_names: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the true positives in (N,) polygons, and the false negatives in (M,)."""
    i, j = shapely.STRtree(gt_boxes).query(boxes)
    overlaps = shapely.area(boxes[i] & gt_boxes[j]) * (names[i] == gt_names[j])
    ious = overlaps / (shapely.area(boxes[i]) + shapely.area(gt_boxes[j]) - overlaps)
    is_correct, is_missed = np.zeros(len(boxes), bool), np.ones(len(gt_boxes), bool)
    for pair in np.argsort(-ious)[: np.count_nonzero(ious > _MIN_IOU)]:
        if is_missed[j[pair]] and not is_correct[i[pair]]:
            is_correct[i[pair]], is_missed[j[pair]] = True, False
    return is_correct, is_missed


def draw_clicks(boxes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (N,) points, uniformly distributed in a disk around the center of each polygon."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(boxes)).reshape(-1, 5, 2)
    lengths = np.linalg.norm(np.diff(corners, axis=1), axis=-1).max(1)
    radii = _MAX_CLICK_OFFSET * lengths * np.sqrt(rng.random(len(boxes)))
    angles = rng.uniform(0, 2 * np.pi, len(boxes))
    offsets = radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return shapely.points(corners[:, :4].mean(1) + offsets)


def replace_layer(
    path: Path, name: str, shapes: np.ndarray, columns: dict[str, np.ndarray], crs: str | None
) -> None:
    values = shapely.to_wkb(shapes), list(columns.values()), list(columns)
    raw.write(path, *values, layer=name, geometry_type="Unknown", crs=crs)


def review_geopackage(path: Path, ground_truth: Path) -> None:
    """Delete the false positives, click the false negatives, and mark every window as reviewed."""
    _, gt_boxes, gt_columns = read_features(str(ground_truth), 0)
    crs, windows, window_columns = read_features(str(path), "windows")
    _, boxes, columns = read_features(str(path), "detections")
    is_correct, is_missed = match_boxes(boxes, columns["class"], gt_boxes, gt_columns["class"])
    is_missed &= shapely.intersects(shapely.union_all(windows), gt_boxes)
    clicks = draw_clicks(gt_boxes[is_missed], np.random.default_rng(0))
    columns = {key: values[is_correct] for key, values in columns.items()}
    window_columns["reviewed"][:] = True
    replace_layer(path, "detections", boxes[is_correct], columns, crs)
    replace_layer(path, "missed", clicks, {"class": gt_columns["class"][is_missed]}, crs)
    replace_layer(path, "windows", windows, window_columns, crs)
    print(f"Deleted {np.count_nonzero(~is_correct)} box(es), and added {len(clicks)} point(s).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("geopackage", type=Path)
    parser.add_argument("ground_truth", type=Path, help="in the same CRS, with a field `class`")
    args = parser.parse_args()
    review_geopackage(args.geopackage, args.ground_truth)
