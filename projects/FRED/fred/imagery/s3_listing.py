"""Lists the objects under an S3 prefix, with the credentials and endpoint of a remote raster."""

import itertools
import re
import time

from fred.utils.errors import InputError

from .gdal_api import iterate_directory
from .gdal_files import create_gdal_env, get_retry_delays
from .listing import MAX_INPUTS, is_listed
from .sources import RemoteSource

_ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
_TRANSIENT_CODES = "InternalError", "RequestTimeout", "ServiceUnavailable", "SlowDown"


def list_s3_prefix(prefix: RemoteSource, suffixes: set[str]) -> list[RemoteSource]:
    """Return the sorted objects under `prefix`, selected as `list_files` selects files."""
    directory = RemoteSource(f"{str(prefix).rstrip('/')}/")
    for attempt in itertools.count():
        try:
            with create_gdal_env(prefix):
                keys = iterate_directory(directory.gdal_path)
                listed = (key for key in keys if is_listed(key, suffixes))
                names = sorted(itertools.islice(listed, MAX_INPUTS + 1))
            return [RemoteSource(f"{directory}{name}") for name in names]
        except OSError as error:
            # Only the code is reported, because the response may quote the session token.
            code = match[1] if (match := _ERROR_CODE.search(str(error))) else None
            cause = code or str(error)[:200]
        is_permanent = code not in _TRANSIENT_CODES if code else "AWS_NO_SIGN_REQUEST" in cause
        if is_permanent or attempt >= len(delays := get_retry_delays(cause)):
            break
        time.sleep(delays[attempt])
    raise InputError(f"{prefix}: cannot be listed ({cause})")
