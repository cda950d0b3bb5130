"""Downloading of a remote file, with the credentials and retries of a remote raster."""

import base64
import http.client
import itertools
import shutil
import string
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from fred.utils.errors import InputError
from fred.utils.redaction import redact_secrets

from .gdal_api import copy_file
from .gdal_files import create_gdal_env, get_retry_delays
from .sources import RemoteSource

_TIMEOUT = 60  # seconds without data


def _download_http(url: str, path: Path) -> None:
    """Make one request. Unlike GDAL, this needs no range requests, and reports the HTTP status."""
    parts = urlsplit(quote(url, string.punctuation, errors="surrogateescape"))
    credentials, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if credentials:
        token = base64.b64encode(unquote(credentials).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT) as response, path.open("wb") as file:
        if response.length and response.length > shutil.disk_usage(path.parent).free:
            raise InputError(
                f"{RemoteSource(url)}: its {response.length:,} bytes do not fit in "
                f"{path.parents[1]}; set TMPDIR to a directory with more space"
            )
        shutil.copyfileobj(response, file)
        if response.length:
            raise ConnectionError(f"the last {response.length:,} bytes did not arrive")


def download_file(source: RemoteSource, path: Path) -> None:
    """Copy `source` to `path`, in a temporary directory. Raise `InputError` if all retries fail."""
    for attempt in itertools.count():
        try:
            if not source.is_s3:
                return _download_http(source.url, path)
            with create_gdal_env(source):
                return copy_file(source.gdal_path, path)
        except urllib.error.HTTPError as error:
            cause = f"HTTP response code: {error.code}"
            error.close()
        except (OSError, http.client.HTTPException) as error:
            cause = redact_secrets(str(error))
        if attempt >= len(delays := get_retry_delays(cause)):
            break
        time.sleep(delays[attempt])
    # This is raised outside `except`, because a chained error would show the signed URL.
    raise InputError(f"{source}: cannot be downloaded ({cause})")
