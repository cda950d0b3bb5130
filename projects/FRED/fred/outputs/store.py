"""An output directory that tracks the files that FRED wrote, so that it never replaces others.

Each file has a record in `.fred/`, with a hash of its content. A file without a record is the
user's, and one whose hash differs was edited. Neither is ever replaced.
"""

import errno
import hashlib
import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from fred.utils.errors import InputError
from fred.utils.files import encode_text, truncate_name

logger = logging.getLogger(__name__)

RECORDS_DIRECTORY = ".fred"
_SQLITE_HEADER_BYTES = 100  # Not hashed, because they change whenever QGIS opens a GeoPackage.


class FileState(Enum):
    ABSENT = auto()
    UNCHANGED = auto()  # written by FRED for this owner
    EDITED = auto()  # written by FRED for this owner, and modified since
    FOREIGN = auto()  # the user's, or another owner's


class Entry(NamedTuple):
    """The state of one path. Only an `UNCHANGED` file has a `cache_key` and a `digest`."""

    path: Path
    state: FileState
    cache_key: str | None = None
    digest: str | None = None

    @property
    def is_writable(self) -> bool:
        return self.state in (FileState.ABSENT, FileState.UNCHANGED)


def _compute_digest(path: Path) -> str | None:
    """Return the hash of a file's content, or None for a GeoPackage that is open elsewhere."""
    with path.open("rb") as file:
        if path.suffix == ".gpkg":
            if os.path.lexists(f"{path}-wal"):
                return None
            file.seek(_SQLITE_HEADER_BYTES)
        return hashlib.file_digest(file, "sha256").hexdigest()


class Store:
    """Writes files into a directory atomically. Several processes may use one directory.

    A file's `owner` identifies what it describes, such as an image. Its `cache_key` is a hash of
    its inputs, and shows whether it is up to date. Commands with fixed file names need neither.

    Example:
        >>> with Store(Path("out")) as store, store.open_output("chart.png") as path:
        ...     figure.savefig(path)
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.records_directory = directory, directory / RECORDS_DIRECTORY
        self._temporary_directory = self.records_directory / "partial" / uuid.uuid4().hex

    def __enter__(self) -> Self:
        """Start a run. Delete the temporary files of killed runs, whose locks are not held."""
        lock_path = self._temporary_directory.with_suffix(".lock")
        with self._report_full_disk():
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            with self.acquire_lock():
                for other_path in lock_path.parent.glob("*.lock"):
                    with suppress(Timeout):
                        _remove_run_files(FileLock(other_path).acquire(timeout=0).lock)
                self._run_lock = FileLock(lock_path).acquire().lock
        return self

    def __exit__(self, *_: object) -> None:
        with self.acquire_lock():
            _remove_run_files(self._run_lock)

    def acquire_lock(self, name: str = "lock") -> Any:
        """Return a context that excludes other processes. The default lock guards all writes."""
        return FileLock(self.records_directory / name).acquire(poll_interval=0.002)

    @contextmanager
    def _report_full_disk(self) -> Iterator[None]:
        """Convert ENOSPC and EDQUOT to an error that names the directory."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(f"{self.directory}: the disk is full; no space is left") from error
            raise

    def _get_record_path(self, path: Path) -> Path:
        name = os.fsencode(path.relative_to(self.directory).as_posix())
        return self.records_directory / "files" / hashlib.sha256(name).hexdigest()[:32]

    def _read_record(self, path: Path) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):  # A power failure can leave a record empty.
            return json.loads(self._get_record_path(path).read_bytes())
        return {}

    def _read_entry(self, path: Path, owner: str) -> Entry:
        if not os.path.lexists(path):
            return Entry(path, FileState.ABSENT)
        record = self._read_record(path)
        if record.get("owner") != owner or path.is_symlink() or not path.is_file():
            return Entry(path, FileState.FOREIGN)
        if (digest := _compute_digest(path)) not in record["sources"]:
            return Entry(path, FileState.EDITED)
        return Entry(path, FileState.UNCHANGED, record["sources"][digest], digest)

    def _iterate_entries(self, name: str, owner: str = "") -> Iterator[Entry]:
        """Yield the entries of `a.txt`, `a-2.txt`, `a-3.txt` and so on, for `name` "a.txt"."""
        path = self.directory / name
        for number in itertools.count(1):
            suffix = path.suffix if number == 1 else f"-{number}{path.suffix}"
            yield self._read_entry(path.with_name(truncate_name(path.stem, suffix)), owner)

    def get_entry(self, name: str, owner: str = "") -> Entry:
        return next(self._iterate_entries(name, owner))

    def get_owner(self, path: Path) -> str:
        """Return the owner that `path` was written for, or "" if it has none."""
        return self._read_record(path).get("owner", "")

    def find_entry(self, name: str, owner: str = "") -> Entry:
        """Return the entry of `name`, or of its first numbered variant that is not `FOREIGN`."""
        return next(e for e in self._iterate_entries(name, owner) if e.state != FileState.FOREIGN)

    def find_unchanged(self, name: str) -> Path | None:
        """Return the file that `open_output(name)` would replace, which may be numbered."""
        entry = next(entry for entry in self._iterate_entries(name) if entry.is_writable)
        return entry.path if entry.state == FileState.UNCHANGED else None

    def require_writable(self, name: str) -> None:
        """Raise `InputError` unless a file can be written under exactly this `name`."""
        if not (entry := self.get_entry(name)).is_writable:
            is_edited = entry.state == FileState.EDITED
            cause = "it has been edited" if is_edited else "FRED has no record of writing it"
            raise InputError(
                f"{entry.path}: will not be replaced, because {cause}; "
                "move it, or choose another --output"
            )

    @contextmanager
    def _create_temporary_path(self, suffix: str) -> Iterator[Path]:
        path = self._temporary_directory / f"{uuid.uuid4().hex}{suffix}"
        try:
            with self._report_full_disk():
                self._temporary_directory.mkdir(exist_ok=True)
                yield path
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def open_replacement(self, record_path: Path) -> Iterator[Path]:
        """Yield a path to write to, which then replaces a file in `records_directory`."""
        with self._create_temporary_path(record_path.suffix) as temporary_path:
            yield temporary_path
            record_path.parent.mkdir(exist_ok=True)
            temporary_path.replace(record_path)

    @contextmanager
    def open_output(self, name: str, owner: str = "", cache_key: str = "") -> Iterator[Path]:
        """Yield a path to write to. If the block succeeds, that file is renamed to `name`.

        If the file `name` is foreign or edited, the new file gets a numbered name.
        """
        with self._create_temporary_path(Path(name).suffix) as temporary_path:
            yield temporary_path
            digest = _compute_digest(temporary_path)
            with self.acquire_lock():
                entries = enumerate(self._iterate_entries(name, owner))
                skipped_count, entry = next((i, e) for i, e in entries if e.is_writable)
                # The record has the cache key of both versions by digest, so it is valid whether
                # or not the rename happens.
                versions = {entry.digest: entry.cache_key, digest: cache_key}
                versions.pop(None, None)
                file = entry.path.relative_to(self.directory).as_posix()
                with self.open_replacement(self._get_record_path(entry.path)) as path:
                    path.write_text(json.dumps(dict(file=file, owner=owner, sources=versions)))
                entry.path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.replace(entry.path)
        if skipped_count:
            logger.warning(f"{self.directory / name} is kept; the new file is {entry.path.name}")

    def write_text(self, name: str, text: str) -> None:
        with self.open_output(name) as path:
            path.write_bytes(encode_text(text))

    def remove(self, name: str, owner: str = "") -> None:
        """Delete the outdated file `name`, if it is `UNCHANGED`."""
        with self.acquire_lock():
            if (entry := self.get_entry(name, owner)).state == FileState.UNCHANGED:
                entry.path.unlink()
                self._get_record_path(entry.path).unlink()


def _remove_run_files(lock: Any) -> None:
    """Delete a run's temporary directory, and the acquired `lock` that marks it as running."""
    path = Path(lock.lock_file)
    shutil.rmtree(path.with_suffix(""), ignore_errors=True)
    lock.release()
    path.unlink(missing_ok=True)
