"""Shared by all label readers: size limits, and parsers of text, JSON and numbers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fred.utils.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_OBJECTS = 2_000_000  # in one file
MAX_COORDINATE = 1e7


def check_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path}: {size:,} bytes exceed the limit of {MAX_FILE_BYTES:,}")


def check_count(count: int, path: Path | None = None) -> None:
    """Reject a file with too many objects. Pass `path` unless the caller adds the location."""
    if count > MAX_OBJECTS:
        cause = f"{count:,} objects exceed the limit of {MAX_OBJECTS:,} for one file"
        raise InputError(f"{path}: {cause}" if path else cause)


def read_text(path: Path) -> str:
    try:
        check_size(path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: is not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply") from error


def read_lines(path: Path, comment: str = "#") -> Iterator[tuple[str, str]]:
    """Yield the "file:line" and text of each line that is neither blank nor a comment."""
    text = read_text(path)
    check_count(text.count("\n"), path)
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line and not line.startswith(comment):
            yield f"{path}:{number}", line


def parse_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        has_comma = isinstance(value, str) and "," in value
        hint = " (use spaces between numbers and a decimal point)" if has_comma else ""
        raise InputError(f"{str(value)[:40]!r} is not a number{hint}") from None
    if not -MAX_COORDINATE <= number <= MAX_COORDINATE:  # NaN fails this test too.
        raise InputError(f"{str(value)[:40]!r} is not a finite number below {MAX_COORDINATE:,.0f}")
    return number


def parse_difficulty(value: Any) -> int:
    """Parse a "difficult" flag. 2 marks a truncated object, and unknown values give 0."""
    return {"1": 1, "true": 1, "2": 2}.get(str(value).lower(), 0)


def parse_points(values: Sequence[Any]) -> np.ndarray:
    """Parse x1, y1, x2, y2, ... into a (K, 2) array."""
    if len(values) % 2:
        raise InputError(f"has {len(values)} coordinates, expected an even number")
    return np.array([parse_number(value) for value in values]).reshape(-1, 2)


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Parse a stated image size. Return None for 0 or no value, which tools write if unknown."""
    try:
        size = round(parse_number(width)), round(parse_number(height))
    except InputError:
        return None
    return size if min(size) > 0 else None


@contextmanager
def expect_structure(expected: str) -> Iterator[None]:
    """Convert the errors that a malformed document causes into an `InputError`."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"is not {expected}: {error} is missing") from error
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"is not {expected}: a value has the wrong type or length") from error
