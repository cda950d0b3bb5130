"""Label Studio's JSON and JSON-MIN exports: a list of tasks, in percentages of each image."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from fred.imagery.listing import IMAGE_SUFFIXES
from fred.labels.report import Report
from fred.utils.errors import InputError

from .labels import NO_POLYGON, Labels
from .parsing import check_count, expect_structure, parse_number, parse_points, parse_size
from .shapes import Shape, make_rotated_box

Entry = dict[str, Any]

_GEOMETRY_KEYS = "x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points"
_EXTRA_KEYS = "choices", "taxonomy", "text", "score"


def _get_image_name(task: Entry) -> str:
    """Return the task's image name, from an upload, a local file (`?d=path`) or a bucket URL."""
    for value in (task.get("data") or task).values():
        if isinstance(value, str):
            url = urlsplit(value)
            for name in (value, unquote(url.path), *parse_qs(url.query).get("d", ())):
                if "?" not in name and Path(name).suffix.lower() in IMAGE_SUFFIXES:
                    return unquote(name) if name is value else name
    raise InputError("the task names no image")


def _merge_results(results: Iterable[tuple[Hashable, Entry]]) -> list[Entry]:
    """Merge the values that share a region key. Each control tag gives a region one result."""
    regions: dict[Hashable, Entry] = defaultdict(dict)
    for region_key, values in results:
        region = regions[region_key]
        for key, value in values.items():
            if key in region and (key.endswith("labels") or key in ("taxonomy", "choices")):
                value = region[key] + [entry for entry in value if entry not in region[key]]
            region[key] = value
    return list(regions.values())


def _iterate_min_results(annotation: Entry) -> Iterator[tuple[Hashable, Entry]]:
    """Yield the results of a JSON-MIN record. They have no IDs, so the geometry is their key."""
    for results in annotation.values():
        occurrences: Counter[str] = Counter()  # One control tag may have coincident regions.
        for result in results if isinstance(results, list) else ():
            if isinstance(result, dict):
                geometry = repr([result.get(key) for key in _GEOMETRY_KEYS])
                occurrences[geometry] += 1
                yield (geometry, occurrences[geometry]), result


def _iterate_results(annotation: Entry) -> Iterator[tuple[Hashable, Entry]]:
    """Yield the results of an annotation in the full JSON, by their region ID."""
    for index, result in enumerate(annotation["result"]):
        sizes = {key: result[key] for key in result if key.startswith("original_")}
        yield result.get("id", index), sizes | (result.get("value") or {})


def _read_regions(records: list[Entry], location: str, report: Report) -> list[Entry] | None:
    """Read the regions of one task, or return None if it has no annotation.

    Args:
        records: the task itself, or in JSON-MIN one record for each of its annotations.
    """
    if "data" in records[0]:
        annotations, iterate = records[0].get("annotations") or [], _iterate_results
    else:
        annotations = [r for r in records if r.get("annotation_id") or any(_iterate_min_results(r))]
        iterate = _iterate_min_results
    annotations = [entry for entry in annotations if not entry.get("was_cancelled")]
    if not annotations:
        return None
    if len(annotations) > 1:
        report.warn("task(s) labeled more than once; the ground truth or latest is used", location)
    selected = max(
        reversed(annotations),
        key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or ""),
    )
    return _merge_results(iterate(selected))


def _pop_class_names(region: Entry) -> list[str]:
    """Remove and return a region's labels, or else its taxonomy's leaves, or else its choices."""
    if names := [name for key in region if key.endswith("labels") for name in region[key]]:
        return names
    if paths := region.pop("taxonomy", None):
        ancestors = {tuple(path[:depth]) for path in paths for depth in range(len(path))}
        return [path[-1] for path in paths if tuple(path) not in ancestors]
    return region.pop("choices", [])


def _parse_shape(region: Entry, size: tuple[int, int]) -> Shape | None:
    """Return a region's shape in pixels, or None for a keypoint."""
    scale = np.array(size) / 100
    if "points" in region:
        return Shape(parse_points([v for x, y in region["points"] for v in (x, y)]) * scale)
    if "rle" in region:
        raise InputError("brush masks cannot be read; draw rectangles or polygons")
    degrees = parse_number(region.get("rotation") or 0)
    if "radiusX" in region:
        center, radii = parse_points([region[k] for k in ("x", "y", "radiusX", "radiusY")]) * scale
        return make_rotated_box(center[0], center[1], 2 * radii[0], 2 * radii[1], degrees)
    if "keypointlabels" in region:
        return None
    corner, sides = parse_points([region[k] for k in ("x", "y", "width", "height")]) * scale
    box = make_rotated_box(0, 0, sides[0], sides[1], degrees)  # The pivot is the first corner.
    return box._replace(polygon=box.polygon - box.polygon[0] + corner)


def _add_region(labels: Labels, location: str, region: Entry, report: Report) -> None:
    if not region.keys() & {"x", "points", "rle"}:  # an image-level choice or note
        return
    labels.size = parse_size(region["original_width"], region["original_height"])
    if labels.size is None:
        raise InputError("original_width and original_height must be positive numbers")
    if (shape := _parse_shape(region, labels.size)) is None:
        report.warn(NO_POLYGON, location)
        return
    names = _pop_class_names(region)
    if len(names) > 1:
        raise InputError(f"the object has more than one class: {', '.join(names)}")
    extras: Entry = {key: region[key] for key in _EXTRA_KEYS if key in region}
    labels.add(location, shape, "".join(names), extras=extras)


def _group_by_task(records: list[Any]) -> dict[int, list[Entry]]:
    """Group the records of each task, by the 1-based position of its first record."""
    groups, positions = defaultdict(list), dict[Hashable, int]()
    for position, record in enumerate(records, 1):
        key: Hashable = position
        if isinstance(record, dict) and "id" in record and "data" not in record:
            with suppress(ValueError, InputError):  # The caller reports an invalid image name.
                key = str(record["id"]), _get_image_name(record)
        groups[positions.setdefault(key, position)].append(record)
    return groups


def read_label_studio(path: Path, document: list[Entry], report: Report) -> list[Labels]:
    images = []
    for number, records in _group_by_task(document).items():
        location = f"{path}, task {number}"
        with report.collect(location), expect_structure("a Label Studio task"):
            location = f"{path}, task {records[0].get('id', number)}"
            labels = Labels(path, "Label Studio", _get_image_name(records[0]))
            if (regions := _read_regions(records, location, report)) is None:
                continue
            check_count(len(regions))
            for index, region in enumerate(regions, 1):
                region_location = f"{location}, region {index}"
                with report.collect(region_location), expect_structure("a Label Studio region"):
                    _add_region(labels, region_location, region, report)
            images.append(labels)
    return images
