"""Ultralytics' NDJSON: a dataset record, then one record of YOLO rows for each image."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fred.labels.report import Report
from fred.utils.errors import InputError

from .labels import Labels
from .parsing import check_count, expect_structure, read_lines
from .yolo import add_yolo_row

# The annotation keys of each task, from the most to the least exact shape.
_TASK_KEYS = dict(obb=["obb"], segment=["segments"], detect=["boxes", "bboxes"], pose=["pose"])
_ANNOTATION_KEYS = [key for keys in _TASK_KEYS.values() for key in keys]


class ImageRecord(NamedTuple):
    source_location: str  # "file:line"
    split: str
    file_name: str
    values: dict[str, Any]


@dataclass
class Manifest:
    """The content of one NDJSON file. Its URLs are never opened."""

    path: Path
    task: str
    image_root: str  # the directory of `images/<split>/<file>`, relative to the file, or ""
    class_names: dict[int, str]
    records: list[ImageRecord]


def is_ndjson(path: Path) -> bool:
    return path.suffix.lower() == ".ndjson"


def _parse_record(location: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too large or too deeply nested")
        raise InputError(f"{location}: is not valid JSON ({cause})") from error


def read_manifest(path: Path) -> Manifest | None:
    """Parse an NDJSON file. Return None if its first line is not Ultralytics' dataset record."""
    lines = read_lines(path)
    location, line = next(lines, (str(path), "null"))
    header = _parse_record(location, line)
    header = header if isinstance(header, dict) else {}
    if header.get("type") != "dataset" and "class_names" not in header:
        return None
    report, records = Report(), []
    with report.collect(location), expect_structure("an Ultralytics dataset record"):
        task, names = str(header.get("task") or "detect"), header["class_names"]
        if task not in _TASK_KEYS:
            raise InputError(f"task is {task!r}, expected one of {', '.join(_TASK_KEYS)}")
        entries = enumerate(names) if isinstance(names, list) else names.items()
        class_names = dict(sorted((int(key), " ".join(str(name).split())) for key, name in entries))
    for location, line in lines:
        values = _parse_record(location, line)
        with report.collect(location), expect_structure("an Ultralytics image record"):
            file_name, split = str(values["file"]), str(values.get("split") or "train").lower()
            records.append(ImageRecord(location, split, file_name, values))
    report.raise_errors()
    return Manifest(path, task, str(header.get("path") or ""), class_names, records)


def read_record(
    manifest: Manifest, record: ImageRecord, size: tuple[int, int], report: Report
) -> Labels:
    """Read one image's objects. `size` is the image's width and height in pixels."""
    labels = Labels(manifest.path, "NDJSON", record.file_name, size)
    with report.collect(record.source_location), expect_structure("an Ultralytics image record"):
        annotations = record.values.get("annotations") or {}
        keys = [key for key, rows in annotations.items() if rows]
        if not keys:
            return labels
        key = next((k for k in _TASK_KEYS[manifest.task] + _ANNOTATION_KEYS if k in keys), None)
        if key is None:
            raise InputError(f"annotations has {keys[0]!r}, expected one of {_ANNOTATION_KEYS}")
        check_count(len(annotations[key]))
        for number, row in enumerate(annotations[key], 1):
            location = f"{record.source_location}, object {number}"
            with report.collect(location), expect_structure("a list of a class and coordinates"):
                fields = [str(value) for value in [] + row]  # This fails for anything but a list.
                add_yolo_row(labels, location, fields, manifest.class_names, size, key == "pose")
    return labels
