"""Atomic creation of files and directories."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

_MAX_NAME_BYTES = 255  # the longest file name on common file systems


def truncate_name(stem: str, suffix: str, reserved_bytes: int = 0) -> str:
    """Return `stem + suffix`, with `stem` truncated to leave `reserved_bytes` of the name limit."""
    while len(os.fsencode(stem + suffix)) > _MAX_NAME_BYTES - reserved_bytes:
        stem = stem[:-1]
    return stem + suffix


def encode_text(text: str) -> bytes:
    """Encode text as UTF-8. The bytes of a file name that is not Unicode become escape codes."""
    return text.encode("utf-8", "backslashreplace")


@contextmanager
def create_atomic_path(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Args:
        durable: call fsync first, so that the file also survives a power failure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(truncate_name(f".partial-{os.getpid()}-{path.stem}", path.suffix))
    try:
        yield partial
        if durable:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_empty_directory(directory: Path) -> None:
    if os.path.lexists(directory) and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory}: is not an empty directory; use a new or empty one")


@contextmanager
def create_atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose contents move to `directory` if the block succeeds.

    `directory` must be new or empty.
    """
    require_empty_directory(directory)
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    parent = directory if directory.exists() else directory.parent
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as temporary:
        partial = Path(temporary, "data")
        partial.mkdir()
        yield partial
        if parent == directory:  # A working directory or a mount point cannot be replaced.
            for path in list(partial.iterdir()):
                path.rename(directory / path.name)
        else:
            partial.rename(directory)


def write_text(path: Path, text: str, durable: bool = False) -> None:
    with create_atomic_path(path, durable) as partial:
        partial.write_bytes(encode_text(text))


def remove_partial_files(directory: Path) -> None:
    """Delete the partial files of a killed process. No other process may be writing here."""
    for partial in directory.glob(".partial-*"):
        partial.unlink(missing_ok=True)


def find_unused_directory(path: Path) -> Path:
    """Return the first of `path`, `path2`, `path3`... that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}{number}")
    return candidate
