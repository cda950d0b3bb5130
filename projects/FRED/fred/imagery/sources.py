"""Parsing of image sources: local paths, and HTTP or S3 URLs."""

import hashlib
import os
import re
import string
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from fred.utils.errors import InputError
from fred.utils.redaction import redact_secrets

_SCHEME = re.compile(r"(https?|s3)://", re.IGNORECASE)
_GDAL_HTTP_PREFIX = re.compile(r"^/vsicurl(?:_streaming)?/(https?):/+", re.IGNORECASE)
_GDAL_S3_PREFIX = re.compile(r"^/vsis3(?:_streaming)?/")
_REMOTE_PREFIX = re.compile(r"/vsi\w+[/?]|[a-z][a-z0-9+]+:/", re.IGNORECASE)
# Query parameters that authorize a request and do not select the object: AWS, GCS, Alibaba OSS,
# CloudFront, Cloud CDN and Akamai signatures, and API tokens.
_AUTHORIZATION_PARAMETER = re.compile(
    r"x-(amz|goog|oss)-.*|x-id|response-.*|(aws|oss)accesskeyid|googleaccessid|policy|key-pair-id"
    r"|hash-algorithm|keyname|urlprefix|hdnts|hmac|jwt|sig|signature|exp|expires|expiry"
    r"|auth|authorization|password|(api|access|auth|subscription)[-_]?key"
    r"|_*((access|api|auth|id|private|security|session)[-_]?)?token_*"
)
# The fields of an Azure shared access signature. They count only beside its `sig` parameter.
_AZURE_SAS_PARAMETER = re.compile(
    r"s[eiprstv]|sdd|ses|sip|spr|srt|sk[estv]|sk[ot]id|s[au]oid|scid|skdutid|sduoid|rsc[cdelt]"
)


@dataclass(frozen=True, repr=False)
class RemoteSource:
    """The URL of a remote raster. `str` and `name` omit the password and the query as secrets."""

    url: str

    def __str__(self) -> str:
        if self.is_s3:  # An S3 key may hold "?" or "@", and its credentials are kept elsewhere.
            return self.url.partition("?X-Amz-")[0]
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def __repr__(self) -> str:
        return f"RemoteSource({str(self)!r})"

    @property
    def identity(self) -> str:
        """A secret-free identifier of the object, which does not change when the URL is re-signed.

        It is `str(self)`, followed by a hash of any query parameters that are not authorization.
        """
        query = "" if self.is_s3 else urlsplit(self.url).query
        parameters = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
        is_azure = any(name.lower() == "sig" for name, _ in parameters)
        selectors = [
            (name, value)
            for name, value in sorted(parameters, key=lambda parameter: parameter[0])
            if not _AUTHORIZATION_PARAMETER.fullmatch(name.lower())
            and not (is_azure and _AZURE_SAS_PARAMETER.fullmatch(name.lower()))
        ]
        if not selectors:
            return str(self)
        return f"{self}#{hashlib.sha256(repr(selectors).encode()).hexdigest()[:16]}"

    @property
    def is_s3(self) -> bool:
        return self.url[:3].lower() == "s3:"

    @property
    def path(self) -> PurePosixPath:
        """The host, followed by the path."""
        text = str(self).partition("://")[2]
        return PurePosixPath(text if self.is_s3 else unquote(text))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def gdal_path(self) -> str:
        scheme, _, rest = (str(self) if self.is_s3 else self.url).partition("://")
        if self.is_s3:
            return f"/vsis3/{rest}"
        # Like a browser, this escapes spaces and non-ASCII characters but keeps existing escapes.
        escaped = quote(rest, string.punctuation, errors="surrogateescape")
        return f"/vsicurl/{scheme.lower()}://{escaped}"


@dataclass(frozen=True)
class BandFiles:
    """Rasters that each hold some bands of one image, in the order of the bands."""

    files: tuple[Path | RemoteSource, ...]

    def __str__(self) -> str:
        return f"{self.files[0]} and {len(self.files) - 1} more"


def list_source_files(source: Path | RemoteSource | BandFiles) -> tuple[Path | RemoteSource, ...]:
    return source.files if isinstance(source, BandFiles) else (source,)


def parse_source(source: str | os.PathLike[str] | RemoteSource) -> Path | RemoteSource:
    """Return a `RemoteSource` for an HTTP or S3 URL, also as a GDAL /vsi path, or else a `Path`."""
    if isinstance(source, RemoteSource):
        return source
    text = os.fspath(source)
    if text.startswith("file:///"):
        from urllib.request import url2pathname

        return Path(url2pathname(text.removeprefix("file://")))
    if isinstance(source, str) or text.startswith("/vsi"):
        url = _GDAL_S3_PREFIX.sub("s3://", _GDAL_HTTP_PREFIX.sub(r"\1://", text.strip()))
        if url.startswith("/vsicurl?"):  # /vsicurl?option=value&url=...
            url = dict(parse_qsl(url.partition("?")[2])).get("url", url)
        if _SCHEME.match(url):
            try:
                _ = urlsplit(url).port
            except ValueError:
                raise InputError(f"{url}: is not a valid URL") from None
            return RemoteSource(url)
    # Any other URL is reported as a missing file, under a name that is safe to record.
    return Path(redact_secrets(text) if _is_url(text) else text)


def _is_url(text: str) -> bool:
    """Test whether a path starts with a scheme or GDAL prefix that is not a local directory."""
    return (match := _REMOTE_PREFIX.match(text)) is not None and not os.path.isdir(match[0])


def check_local_path(path: Path) -> None:
    """Raise `InputError` if `path` is a URL. Only rasters can be read from a network."""
    if _is_url(str(path)):
        raise InputError(f"{path}: is a URL, but a local path is required; download it first")
