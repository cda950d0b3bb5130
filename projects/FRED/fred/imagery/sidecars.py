"""Sidecar files that georeference an image: world files, .prj and .aux.xml."""

import os
from pathlib import Path

from fred.utils.errors import InputError

_MAX_BYTES = 100_000


def _find_sidecar(image_path: Path, suffixes: list[str]) -> Path | None:
    """Return the first file with the image's stem and one of `suffixes`, in any usual case."""
    # Listing the directory for each image would take quadratic time, so each name is tested.
    directory, stem = os.path.join(image_path.parent, ""), image_path.stem
    stems = dict.fromkeys([stem, stem.lower(), stem.upper()])
    suffixes = [case(text) for text in suffixes for case in (str.lower, str.upper, str.capitalize)]
    paths = (f"{directory}{stem}.{suffix}" for stem in stems for suffix in suffixes)
    # For a missing file, `access` is several times faster than `isfile`.
    return next((Path(p) for p in paths if os.access(p, os.F_OK) and os.path.isfile(p)), None)


def find_world_file(image_path: Path) -> Path | None:
    suffix = image_path.suffix[1:]
    return _find_sidecar(image_path, [f"{suffix[:1]}{suffix[-1:]}w", f"{suffix}w", "wld"])


def find_projection_file(image_path: Path) -> Path | None:
    return _find_sidecar(image_path, ["prj"])


def has_georeference_file(image_path: Path) -> bool:
    """Return whether a world file or GDAL's .aux.xml georeferences the image."""
    sidecar = image_path.with_name(image_path.name + ".aux.xml")
    text = sidecar.read_bytes() if os.path.isfile(sidecar) else b""
    tags = b"<GeoTransform", b"<GCPList", b'domain="RPC"'
    return any(tag in text for tag in tags) or find_world_file(image_path) is not None


def read_sidecar(path: Path) -> str:
    """Read a small text file in UTF-8 or, as Windows programs write it, in UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").strip("\x1a \t\r\n")


def read_world_file(path: Path) -> tuple[float, ...]:
    """Read the affine transform (a, b, c, d, e, f) from pixel corners to map coordinates."""
    try:
        a, d, b, e, x, y = (float(n.replace(",", ".")) for n in read_sidecar(path).split()[:6])
    except ValueError as error:
        raise InputError(f"{path}: expected a world file with six numbers, one per line") from error
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2  # (x, y) is a pixel center.
