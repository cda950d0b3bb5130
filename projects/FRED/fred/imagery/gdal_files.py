"""GDAL dataset handles, with retries for remote reads and failures raised as `InputError`."""

import functools
import itertools
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from http import HTTPStatus
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError
from rasterio.session import DummySession

from fred.utils.errors import InputError
from fred.utils.redaction import redact_record

from .gdal_api import raise_on_unread_directory
from .sources import RemoteSource
from .vrt import list_dependencies

CACHE_BYTES = 192 << 20  # By default, GDAL's cache grows to 5% of the machine's memory.
_OPTIONS = dict(
    GDAL_CACHEMAX=CACHE_BYTES,
    GDAL_ERROR_ON_LIBJPEG_WARNING=True,  # Otherwise a truncated JPEG reads as gray.
    GDAL_PNG_WHOLE_IMAGE_OPTIM=False,  # This fast path does not detect a truncated PNG.
)
_HTTP_OPTIONS = dict(  # The user's environment variables override these.
    CPL_VSIL_CURL_NON_CACHED="/vsicurl/:/vsis3/",  # Otherwise a retry gets the cached failure.
    CPL_VSIL_CURL_USE_HEAD="NO",  # Some servers reject HEAD, and a signature is valid only for GET.
    GDAL_HTTP_CONNECTTIMEOUT="20",
    GDAL_HTTP_LOW_SPEED_TIME="60",
    GDAL_HTTP_LOW_SPEED_LIMIT="1",
)
# Otherwise each possible sidecar costs a request.
_REMOTE_OPTIONS = dict(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR")
_RETRY_SECONDS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)
_RATE_LIMIT_RETRY_SECONDS = (16.0, 32.0)  # follow those above; a quota is often per minute
_HTTP_STATUS = re.compile(r"HTTP (?:response|error) code[^\n]*?: (\d{3})\b")

# These loggers of rasterio repeat GDAL's messages, which can hold a signed URL.
for _name in ("", "._base", "._env", "._err", "._io", ".env"):
    logging.getLogger(f"rasterio{_name}").addFilter(redact_record)


def get_retry_delays(cause: str) -> tuple[float, ...]:
    """Return the seconds to wait before each retry of a remote read that failed with `cause`."""
    status = int(match[1]) if (match := _HTTP_STATUS.search(cause)) else 0
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return _RETRY_SECONDS + _RATE_LIMIT_RETRY_SECONDS
    if "not recognized as" in cause:  # An outage can cause this once; a retry reports it.
        return _RETRY_SECONDS[:2]
    if "Range downloading not supported" in cause:
        return ()
    is_permanent = 400 <= status < 500 and status != HTTPStatus.REQUEST_TIMEOUT
    return () if is_permanent else _RETRY_SECONDS


def create_gdal_env(source: Path | RemoteSource) -> rasterio.Env:
    """Return the context in which GDAL reads `source`."""
    defaults = (
        _HTTP_OPTIONS | _REMOTE_OPTIONS if isinstance(source, RemoteSource) else _HTTP_OPTIONS
    )
    options = {key: value for key, value in defaults.items() if key not in os.environ}
    # GDAL reads the credentials itself. By default, each context would start a boto3 session.
    return rasterio.Env(DummySession(), **_OPTIONS, **options)


class GdalFile:
    """A raster and its overviews, each opened on first use."""

    def __init__(self, source: Path | RemoteSource) -> None:
        self.source = source
        self._datasets: dict[int, Any] = {}
        self._descriptor: int | None = None

    def apply[Result](self, action: Callable[[Any], Result], level: int = 0) -> Result:
        """Return `action(dataset)` for the open rasterio dataset. Retry a failed remote read.

        Args:
            level: 0 for the full resolution, or the 1-based index of an overview.
        """
        for attempt in itertools.count():
            try:
                check_errors = raise_on_unread_directory if self._is_remote else nullcontext
                with create_gdal_env(self.source), check_errors():
                    if level not in self._datasets:
                        overview = {"overview_level": level - 1} if level else {}
                        with catch_warnings(action="ignore", category=NotGeoreferencedWarning):
                            self._datasets[level] = rasterio.open(self._get_path(), **overview)
                    return action(self._datasets[level])
            except (RasterioError, CPLE_BaseError, CRSError, UnicodeError, OSError) as error:
                # GDAL aborts the download of an error page, which curl then also reports.
                cause = str(error.__cause__ or error).partition(" - Failure writing output")[0]
            self.close()
            delays = get_retry_delays(cause) if self._is_remote else ()
            if attempt >= len(delays):
                break
            time.sleep(delays[attempt])
        # This is raised outside `except`, because a chained error would show the signed URL.
        raise InputError(f"{self.source}: cannot be read as an image ({cause})")

    @property
    def is_open(self) -> bool:
        return bool(self._datasets)

    @functools.cached_property
    def _is_remote(self) -> bool:
        """Whether reading needs a network, as for a VRT with a remote source."""
        return any(isinstance(source, RemoteSource) for source in list_dependencies(self.source))

    def _get_path(self) -> str | Path:
        if isinstance(self.source, RemoteSource):
            return self.source.gdal_path
        path = self.source.absolute()  # rasterio never parses an absolute path as a URI.
        try:
            str(path).encode()
        except UnicodeEncodeError:  # GDAL accepts only names that are valid UTF-8.
            if self._descriptor is None:
                self._descriptor = os.open(path, os.O_RDONLY)
            return f"/dev/fd/{self._descriptor}"
        return path

    def close(self) -> None:
        """Close the datasets. The next `apply` reopens them."""
        if self._datasets:
            with create_gdal_env(self.source):
                while self._datasets:
                    self._datasets.popitem()[1].close()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
