"""Parses YOLO's lines of normalized coordinates, and the `data.yaml` with their class names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fred.labels.report import Report
from fred.utils.errors import InputError

from .labels import Labels
from .parsing import parse_number, parse_points, read_lines, read_text
from .shapes import Shape, make_hbb

MAX_NORMALIZED_COORDINATE = 3  # Corners may lie outside the image, but larger values are pixels.
_MAX_KEYPOINT_OFFSET = 0.6  # from the center of its box, as a fraction of the box's sides


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a `data.yaml` with all values as strings, to preserve classes such as `no` or `007`."""
    try:
        settings = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", "")
        raise InputError(f"{path}{line}: is not valid YAML ({problem})") from error
    return settings if isinstance(settings, dict) else {}


def read_class_names(path: Path) -> dict[int, str]:
    """Return the class names by ID, from a `data.yaml` or from a list such as `classes.txt`."""
    if not is_yaml(path):  # Only "# " starts a comment, because "#1 tank" can be a class.
        return dict(enumerate(line for _, line in read_lines(path, comment="# ")))
    names = read_yaml(path).get("names")
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not isinstance(names, dict) or not names:
        raise InputError(f"{path}: `names` must list the classes")
    if not all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
        raise InputError(f"{path}: `names` must map class IDs to names")
    has_duplicates = len(set(names.values())) < len(names)
    if "" in names.values() or (has_duplicates and " #" in read_text(path)):
        raise InputError(
            f"{path}: a class name is empty or duplicated; quote names that contain #, "
            "which starts a YAML comment"
        )
    return dict(sorted((int(key), " ".join(name.split())) for key, name in names.items()))


def _matches_pose_layout(values: np.ndarray, step: int) -> bool:
    """Return whether (N, C) `values` are boxes that contain keypoints of `step` numbers each."""
    if values.shape[1] <= 4 or (values.shape[1] - 4) % step:
        return False
    centers, sides = values[:, None, :2], values[:, None, 2:4]
    keypoints = values[:, 4:].reshape(len(values), -1, step)
    inside = (abs(keypoints[..., :2] - centers) <= _MAX_KEYPOINT_OFFSET * sides).all(-1)
    if not (inside | (keypoints[..., :2] == 0).all(-1)).all():
        return False
    if step == 3:
        return bool(np.isin(keypoints[..., 2], (0, 1, 2)).all())
    # A polygon can pass that test too. Then its second corner, which was read as the box's size,
    # lies inside the box like the others. An oriented box is also a parallelogram.
    size_is_outside = (abs(sides - centers) > _MAX_KEYPOINT_OFFSET * sides).any(-1)
    corners = values[:, :8].reshape(len(values), -1, 2)
    parallelograms = corners.shape[1] == 4 and np.allclose(
        corners[:, 0] + corners[:, 2], corners[:, 1] + corners[:, 3], atol=0.01
    )
    return size_is_outside.mean() > 0.5 and not parallelograms


def are_poses(lines: Sequence[list[str]], names_file: Path) -> bool:
    """Return whether the fields in `lines` are YOLO poses, which can resemble polygons."""
    if is_yaml(names_file) and "kpt_shape" in read_yaml(names_file):
        return True
    try:
        values = np.array(lines, float)[:, 1:]
    except (ValueError, IndexError):  # The lines differ in length, as only polygons do.
        return False
    return _matches_pose_layout(values, 3) or _matches_pose_layout(values, 2)


def _parse_shape(fields: list[str], size: tuple[int, int]) -> Shape:
    if len(fields) == 5:
        raise InputError(
            "the sixth of six columns could be an angle or a score; expected `class cx cy w h` "
            "for a horizontal box, or the four corners of an oriented one"
        )
    if len(fields) < 4 or len(fields) % 2:
        raise InputError(
            f"has {len(fields) + 1} column(s); expected `class cx cy w h` or "
            "`class x1 y1 x2 y2 x3 y3 x4 y4`, separated by spaces"
        )
    points = parse_points(fields)
    if np.median(abs(points)) > MAX_NORMALIZED_COORDINATE:
        raise InputError("coordinates must be normalized by the image size, not pixels")
    if len(points) > 2:
        return Shape(points * size)
    center, sides = points * size
    return make_hbb(*(center - sides / 2), *(center + sides / 2))


def add_yolo_row(
    labels: Labels,
    source_location: str,
    row: list[str],
    class_names: dict[int, str],
    size: tuple[int, int],
    is_pose: bool,
) -> None:
    """Add a box or polygon from its class ID and coordinates. A pose's keypoints are skipped."""
    class_id, *fields = row
    fields = fields[:4] if is_pose else fields
    extras = {"score": parse_number(fields.pop())} if len(fields) == 9 else None
    shape = _parse_shape(fields, size)
    if parse_number(class_id) not in class_names:
        expected = ", ".join(f"{key}: {name}" for key, name in class_names.items())
        raise InputError(f"unknown class {class_id}; the classes are {expected}")
    labels.add(source_location, shape, class_names[int(float(class_id))], extras=extras)


def read_yolo(
    path: Path, class_names: dict[int, str], size: tuple[int, int], is_pose: bool, report: Report
) -> Labels:
    """Read horizontal boxes, oriented boxes and polygons. With `is_pose`, keypoints are skipped."""
    labels = Labels(path, "YOLO")
    for source_location, line in read_lines(path):
        with report.collect(source_location):
            add_yolo_row(labels, source_location, line.split(), class_names, size, is_pose)
    return labels
