"""DOTA's result files: `Task1_<class>.txt` with corners, `Task2_<class>.txt` with bounds."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from fred.labels.formats.parsing import parse_number, read_lines
from fred.labels.report import Report
from fred.structures.detections import Detections
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_path

# These are percent-encoded: fields are split at whitespace, and "#" may start a comment. The
# surrogates represent the bytes of a file name that is not valid Unicode.
_UNSAFE_IN_LINES = re.compile(r"^[#\ufeff]|[%\s\x00-\x1f\udc80-\udcff]")
UNSAFE_IN_FILE_NAMES = re.compile(r'[%/\\:*?"<>|\x00-\x1f]')


def _escape_text(text: str, unsafe: re.Pattern[str]) -> str:
    return unsafe.sub(lambda match: quote(match[0], safe="", errors="surrogateescape"), text)


def _unescape_name(field: str) -> str:
    """Decode a scene name. A name that FRED cannot have encoded, such as "5%", is unchanged."""
    name = unquote(field, errors="surrogateescape")
    return name if _escape_text(name, _UNSAFE_IN_LINES) == field else field


def get_task_file_name(class_name: str, task: int = 1) -> str:
    return f"Task{task}_{_escape_text(class_name, UNSAFE_IN_FILE_NAMES)}.txt"


def list_task1(directory: Path) -> list[Path]:
    return sorted(p for p in directory.glob("*") if re.fullmatch(r"(?i)task1_.+\.txt", p.name))


def format_task_files(
    scenes: Mapping[str, Detections], class_names: list[str], task: int = 1
) -> dict[str, str]:
    """Return the text of each class's file, by file name. It is empty for a class with no boxes."""
    lines: dict[str, list[str]] = {name: [] for name in class_names}
    for scene_name, detections in scenes.items():
        field, corners = _escape_text(scene_name, _UNSAFE_IN_LINES), detections.label_corners
        boxes = corners.reshape(-1, 8) if task == 1 else np.hstack([corners.min(1), corners.max(1)])
        pattern = "%s %.6f" + " %.2f" * boxes.shape[1] + "\n"
        rows = np.column_stack([detections.scores, boxes]).tolist()
        for name, row in zip(detections.names, rows, strict=True):
            lines.setdefault(name, []).append(pattern % (field, *row))
    return {get_task_file_name(name, task): "".join(text) for name, text in lines.items()}


def write_submissions(
    directory: Path, scenes: Mapping[str, Detections], class_names: list[str]
) -> None:
    """Write `Task1.zip` and `Task2.zip` for DOTA's evaluation server."""
    for task in (1, 2):
        with (
            create_atomic_path(directory / f"Task{task}.zip") as temporary_path,
            zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for name, text in format_task_files(scenes, class_names, task).items():
                archive.writestr(name, text)


def read_task1(path: Path) -> dict[str, Detections]:
    """Return the detections by scene name, from one Task1 file or a directory of them."""
    files = [path] if path.is_file() else list_task1(path)
    class_names = [unquote(file.stem[len("Task1_") :]) for file in files]
    report, rows = Report(), defaultdict(list)
    for label, file in enumerate(files):
        for source_location, line in read_lines(file, comment="# "):
            name, *numbers = line.rsplit(None, 9)  # Other programs do not escape spaces in names.
            with report.collect(source_location):
                if len(numbers) != 9:
                    raise InputError("expected ten fields: image score x1 y1 ... x4 y4")
                rows[name].append([label, *map(parse_number, numbers)])
    report.raise_errors()
    tables = {_unescape_name(name): np.array(table) for name, table in rows.items()}
    return {
        name: Detections(
            table[:, 2:].reshape(-1, 4, 2), table[:, 1], table[:, 0].astype(int), class_names
        )
        for name, table in tables.items()
    }
