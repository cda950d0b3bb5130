"""The functions of GDAL's C API that remote rasters need and that rasterio does not wrap."""

import ctypes
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rasterio

_ErrorHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_int, ctypes.c_char_p)
_CE_FAILURE = 3
_READ_FAILURE = re.compile(r"TIFF\w*Directory|read TIFF header")


@functools.cache
def _load_gdal() -> ctypes.CDLL:
    """Return the GDAL library that rasterio uses."""
    path = rasterio._base.__file__  # An extension module resolves its dependencies' symbols.
    if sys.platform == "win32":  # A DLL does not.
        wheel_directory = Path(rasterio.__file__).parents[1] / "rasterio.libs"
        path = str(next(wheel_directory.glob("gdal*.dll"), "gdal.dll"))
    library = ctypes.CDLL(path)
    library.VSIGetFileMetadata.restype = ctypes.POINTER(ctypes.c_char_p)
    return library


def fetch_headers(gdal_path: str) -> dict[str, str]:
    """Return the headers by lowercase name. Call this inside `rasterio.Env`.

    GDAL makes the request, so it has the same credentials and proxy as a read.

    Raises:
        OSError: if the server does not return a success status.
    """
    gdal = _load_gdal()
    entries = gdal.VSIGetFileMetadata(gdal_path.encode(), b"HEADERS", None)
    if not entries:
        raise OSError("the server sent no response headers")
    try:
        lines = itertools.takewhile(bool, entries)  # The list ends with a null pointer.
        pairs = [line.decode("latin-1").partition("=") for line in lines]
    finally:
        gdal.CSLDestroy(entries)
    return {name.lower(): value.strip() for name, _, value in pairs}


@contextmanager
def raise_on_unread_directory() -> Iterator[None]:
    """Raise `OSError` on exit if GDAL has failed to read a TIFF directory.

    GDAL only logs this failure, and continues as if the file had no mask band or overviews.
    """
    failures = []

    @_ErrorHandler
    def record_failure(severity: int, _: int, message: bytes) -> None:
        if severity >= _CE_FAILURE and _READ_FAILURE.search(text := message.decode("latin-1")):
            failures.append(text)

    gdal = _load_gdal()
    gdal.CPLPushErrorHandler(record_failure)  # The handler stack is local to the thread.
    try:
        yield
    finally:
        gdal.CPLPopErrorHandler()
    if failures:
        raise OSError(failures[-1])


def copy_file(gdal_path: str, path: Path) -> None:
    """Copy a file of GDAL's virtual file systems to `path`. Call this inside `rasterio.Env`.

    Raises:
        OSError: with GDAL's messages, if the copy is incomplete.
    """
    gdal, unknown_size = _load_gdal(), ctypes.c_uint64(-1)
    gdal.CPLGetLastErrorMsg.restype = gdal.VSIGetLastErrorMsg.restype = ctypes.c_char_p
    gdal.VSIErrorReset()
    if gdal.VSICopyFile(gdal_path.encode(), bytes(path), None, unknown_size, None, None, None):
        raise OSError((gdal.VSIGetLastErrorMsg() or gdal.CPLGetLastErrorMsg()).decode("latin-1"))


def iterate_directory(gdal_path: str) -> Iterator[str]:
    """Yield the relative paths under an S3 directory. Call this inside `rasterio.Env`.

    Raises:
        OSError: if a request fails. GDAL reports that only in a debug message, and ends the
            listing as if it were complete.
    """
    failures = []

    @_ErrorHandler
    def record_failure(severity: int, _: int, message: bytes) -> None:
        text = message.decode("latin-1")
        if severity >= _CE_FAILURE or re.match(r"S3: (?!Switching to)", text):
            failures.append(text.removeprefix("S3: ").replace("(null)", "no response"))

    gdal, options = _load_gdal(), (ctypes.c_char_p * 2)(b"CACHE_ENTRIES=NO", None)
    gdal.VSIOpenDir.restype, gdal.VSIGetLastErrorMsg.restype = ctypes.c_void_p, ctypes.c_char_p
    # The first field of an entry is its name.
    gdal.VSIGetNextDirEntry.restype = ctypes.POINTER(ctypes.c_char_p)
    # By default, GDAL omits archived objects, which would then not be reported as failed.
    config = dict(CPL_DEBUG="S3", CPL_VSIL_CURL_IGNORE_GLACIER_STORAGE="NO")
    with rasterio.Env(rasterio.session.DummySession(), **config):
        gdal.VSIErrorReset()
        gdal.CPLPushErrorHandler(record_failure)
        directory = ctypes.c_void_p(gdal.VSIOpenDir(gdal_path.encode(), -1, options))
        try:
            while directory and (entry := gdal.VSIGetNextDirEntry(directory)):
                yield entry[0].decode()
        finally:
            gdal.VSICloseDir(directory)
            gdal.CPLPopErrorHandler()
    if failures or not directory:
        raise OSError(failures[-1] if failures else gdal.VSIGetLastErrorMsg().decode("latin-1"))
