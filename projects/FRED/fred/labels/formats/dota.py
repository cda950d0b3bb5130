"""DOTA's `labelTxt`, and UCAS-AOD's lines, which also start with four corners in pixels."""

import contextlib
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from fred.labels.report import Report
from fred.structures.sample import normalize_class_name
from fred.utils.errors import InputError

from .labels import Labels
from .parsing import MAX_COORDINATE, parse_number, parse_points, read_lines
from .shapes import Shape

HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:(.*)", re.IGNORECASE)
UCAS_COLUMNS = 13
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_LAYOUT = "x1 y1 x2 y2 x3 y3 x4 y4 class [difficulty]"
_UCAS_LAYOUT = "x1 y1 x2 y2 x3 y3 x4 y4 angle left top width height"
_MAX_UCAS_SKEW = 0.15  # The tolerated deviation from a rectangle, as a fraction of its diagonal.
_MAX_ANGLE_ERROR = 0.35  # A labeled quadrilateral's angles are within about 20 degrees of 90.
_ROUNDING_ANGLE_ERROR = 0.05  # Below this, it is a rectangle with rounded coordinates.
_DIFFICULTIES = (0, 1, 2)
# These words are not class names without a number, so "Type 1" has no difficulty.
_NUMBERED_WORDS = {"type", "class", "category", "label", "group", "model", "level", "grade"}

Line = tuple[str, list[str]]  # source location and fields


def _has_numbered_class_names(lines: Sequence[Line]) -> bool:
    """Return whether the lines' trailing numbers belong to class names, as in "tank 3".

    They do if none is zero, some word is followed by several, and no word could be a class with
    its difficulty, as "ship" could be in "ship 1", "ship 2".
    """
    suffixes = defaultdict(set)
    for _, fields in lines:
        if len(fields) > 9 and _NUMBER.fullmatch(fields[-1]):
            if not fields[-1].isdecimal() or not float(fields[-1]):
                return False
            suffixes[tuple(fields[8:-1])].add(float(fields[-1]))
    return any(len(numbers) > 1 for numbers in suffixes.values()) and all(
        words[-1].casefold() in _NUMBERED_WORDS or max(numbers) > max(_DIFFICULTIES)
        for words, numbers in suffixes.items()
    )


def _compute_angle_error(corners: np.ndarray) -> np.ndarray:
    """Compute the (N,) mean absolute cosine of the angles of (N, 4, 2) quadrilaterals."""
    edges = np.roll(corners, -1, 1) - corners
    lengths = np.linalg.norm(edges, axis=-1, keepdims=True)
    directions = edges / lengths.clip(min=1e-9)
    errors = abs((directions * np.roll(directions, -1, 1)).sum(-1)).mean(1)
    return np.where(lengths.all((1, 2)), errors, 1)


def _find_class_first_lines(lines: Sequence[Line]) -> set[str]:
    """Find the source locations of `class x1 y1 ... x4 y4` lines whose class is a number.

    Such a line also parses as DOTA's, with y4 as its class. Only the angles of the corners
    distinguish the two. One irregular quadrilateral is weak evidence, so the numeric lines vote.
    """
    numeric = {
        location: fields[:9]
        for location, fields in lines
        if len(fields) > 8 and _NUMBER.fullmatch(fields[8])
        if all(_NUMBER.fullmatch(field) and "," not in field for field in fields[:9])
    }
    values = np.array([*numeric.values()], float).reshape(-1, 9)
    values = values.clip(-MAX_COORDINATE, MAX_COORDINATE)
    last_error, first_error = (
        _compute_angle_error(values[:, n : n + 8].reshape(-1, 4, 2)) for n in (0, 1)
    )
    is_class_first = first_error < np.minimum(last_error / 2, _MAX_ANGLE_ERROR)
    is_class_last = last_error < np.minimum(first_error / 2, _MAX_ANGLE_ERROR)
    if is_class_first.sum() <= is_class_last.sum():  # A few files may still be in the other order.
        is_class_first &= first_error < _ROUNDING_ANGLE_ERROR
        is_class_first &= last_error > 3 * _ROUNDING_ANGLE_ERROR
    return set(itertools.compress(numeric, is_class_first))


@functools.lru_cache(maxsize=4096)
def _parse_class_and_difficulty(fields: tuple[str, ...], is_full_name: bool) -> tuple[str, int]:
    """Parse the fields after the corners. With `is_full_name`, all belong to the class name."""
    words, difficulty = list(fields), 0.0
    if len(words) > 1 and not is_full_name and _NUMBER.fullmatch(words[-1]):
        *words, last = words
        difficulty = parse_number(last)
        if difficulty not in _DIFFICULTIES:
            raise InputError(
                f"the difficulty is {last}, expected 0, 1 or 2; "
                "if that is part of the class's name, end the line with 0"
            )
    numbers = [word for word in words if _NUMBER.fullmatch(word)]
    if len(words) > 1 and (words[0] in numbers or not all(map(str.isdecimal, numbers))):
        raise InputError(
            f"too many fields for {_LAYOUT}; if {' '.join(words)!r} is a class, join it with '-'"
        )
    return " ".join(words).strip('"'), int(difficulty)


def _is_fraction(name: str) -> bool:
    """Return whether a class name is a non-integer number, such as a score or a coordinate."""
    return bool(_NUMBER.fullmatch(name)) and not float(name.replace(",", ".")).is_integer()


def read_dota(files: Sequence[Path], class_names: Collection[str], report: Report) -> list[Labels]:
    """Read one directory's files together, to infer the meaning of a trailing number."""
    parsed: list[tuple[Labels, list[Line]]] = []
    for path in files:
        with report.collect():
            labels, lines = Labels(path, "DOTA"), []
            for location, line in read_lines(path):
                if not (header := HEADER.match(line)):
                    lines.append((location, line.split()))
                elif header[1].lower() == "gsd":
                    with contextlib.suppress(InputError):  # DOTA also has "null" and "None" here.
                        labels.gsd = max(parse_number(header[2]), 0) or None
            parsed.append((labels, lines))

    known = set(map(normalize_class_name, class_names))
    all_lines = [line for _, lines in parsed for line in lines]
    class_first = _find_class_first_lines(all_lines)
    is_full_name = not known and _has_numbered_class_names(all_lines)
    if is_full_name:
        message = "path(s) whose lines end in numbers but never 0, read as part of the class name"
        report.warn(message, files[0].parent)
    for labels, lines in parsed:
        for location, fields in lines:
            with report.collect(location):
                if len(fields) < 9:
                    raise InputError(
                        f"has {len(fields)} field(s), expected space-separated {_LAYOUT}"
                    )
                if location in class_first:
                    raise InputError(
                        "has its class first and its corners in pixels; write DOTA's "
                        f"{_LAYOUT}, or YOLO's class x1 y1 ... x4 y4 in fractions of the image size"
                    )
                shape, words = Shape(parse_points(fields[:8])), tuple(fields[8:])
                is_declared = bool(known) and normalize_class_name(" ".join(words)) in known
                name, difficulty = _parse_class_and_difficulty(words, is_full_name or is_declared)
                if _is_fraction(name) and normalize_class_name(name) not in known:
                    raise InputError(
                        f"the class is {name}, expected a name or an integer in {_LAYOUT}; "
                        "if it is a name, list it in classes.txt"
                    )
                labels.add(location, shape, name, difficulty)
    return [labels for labels, _ in parsed]


def _matches_ucas_box(corners: np.ndarray, box: np.ndarray) -> bool:
    """Return whether (4, 2) corners are near-rectangular and centered in an (x, y, w, h) box."""
    a, b, c, d = corners
    diagonals = math.dist(a, c), math.dist(b, d)
    skew = math.dist(a + c, b + d) + abs(diagonals[0] - diagonals[1])
    center = corners.mean(0) - box[:2]
    return skew <= _MAX_UCAS_SKEW * max(diagonals) and all((center >= 0) & (center <= box[2:]))


def read_ucas(path: Path, report: Report) -> Labels:
    """Read one file of UCAS-AOD. The class is the name of its directory.

    The columns have no names, so the corners are checked against the HBB that follows them.
    """
    labels, mismatches = Labels(path, "UCAS-AOD"), []
    name = path.absolute().parent.name
    for location, line in read_lines(path):
        with report.collect(location):
            fields = line.split()
            if len(fields) != UCAS_COLUMNS:
                raise InputError(f"has {len(fields)} field(s), expected UCAS-AOD's {_UCAS_LAYOUT}")
            corners = parse_points(fields[:8])
            if not _matches_ucas_box(corners, parse_points(fields[9:]).ravel()):
                mismatches.append(location)
            labels.add(location, Shape(corners), name)
    if len(mismatches) > len(labels.rows) / 2:
        raise InputError(
            f"{mismatches[0]}: the corners are not a rectangle centered in the axis-aligned box; "
            f"check that the columns are in UCAS-AOD's order, {_UCAS_LAYOUT}"
        )
    for location in mismatches:
        report.warn("object(s) whose corners do not fit their axis-aligned box", location)
    return labels
