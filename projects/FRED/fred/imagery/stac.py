"""Lists the items of a STAC item, item collection, catalog or API, without reading any raster.

Links are followed here, because pystac's traversal keeps every item in memory and stops at the
first broken link. Nothing is validated against a schema, so only the linked documents are fetched.
"""

import itertools
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urljoin, urlsplit

import pystac
import requests
import shapely
from pystac.utils import make_absolute_href
from pystac_client import ItemSearch
from pystac_client.exceptions import APIError
from pystac_client.stac_api_io import StacApiIO
from urllib3 import Retry

from fred.utils.errors import InputError
from fred.utils.redaction import redact_record, redact_secrets

from .listing import MAX_INPUTS
from .sources import BandFiles, RemoteSource, parse_source
from .stac_items import ItemQuery, format_item_time

_RETRY = Retry(
    total=5,
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,  # A POST request for a page changes nothing.
    raise_on_status=False,
)
_TIMEOUT = 20, 60  # seconds to connect, and without data
_PAGE_SIZE = 100
_THREAD_COUNT = 8  # for the item documents of a remote catalog
_MAX_DOCUMENT_BYTES = 1 << 30
_SEARCH_PATH = re.compile(r"/(search|collections/[^/]+/items)/?$")
_INVALID_DOCUMENT_ERRORS = (
    *(pystac.STACError, pystac.STACTypeError, shapely.errors.ShapelyError),
    *(AttributeError, LookupError, TypeError, ValueError),
)

# These loggers quote the URL of each request.
for _name in ("pystac_client.stac_api_io", "urllib3.connectionpool", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(redact_record)

type Location = Path | RemoteSource
type Document = dict[str, Any]


class StacEntry(NamedTuple):
    """An item, or the error of an item or a document that cannot be read."""

    document: Location | None  # None for an item of an item collection
    id: str | None = None
    collection: str | None = None
    datetime: str | None = None
    source: Location | BandFiles | None = None
    error: str | None = None


def _resolve_href(href: str, base: Location) -> Location:
    """Return the target of a link in the document at `base`."""
    if isinstance(base, Path):
        is_url = "://" in href or href.startswith("/vsi")
        return parse_source(href) if is_url else (base.parent / href).resolve()
    url = make_absolute_href(href, base.url) if base.is_s3 else urljoin(base.url, href)
    if isinstance(target := parse_source(url), Path):
        raise InputError(f"links to {href}, but only an http, https or s3 URL is supported")
    return target


def _get_links(document: Document, relation: str) -> list[dict[str, Any]]:
    links = [link for link in document.get("links") or () if link.get("rel") == relation]
    return [link for link in links if "html" not in (link.get("type") or "")]


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    cause = f"it lacks {error}" if isinstance(error, KeyError) else redact_secrets(str(error))[:200]
    return f"is not valid STAC ({cause})"


class StacReader:
    """Yields the items that match `query`. A document or item that fails yields one error."""

    def __init__(self, query: ItemQuery) -> None:
        self.query, self._io = query, StacApiIO(timeout=_TIMEOUT, max_retries=_RETRY)

    def serves_json(self, source: RemoteSource) -> bool:
        """Return whether an HTTP URL's response starts as a JSON object does."""
        try:
            with self._io.session.get(source.url, stream=True, timeout=_TIMEOUT) as response:
                start = next(response.iter_content(64), b"")
                return response.ok and start.lstrip().startswith(b"{")
        except requests.RequestException:
            return False

    def read_items(self, root: Location) -> Iterator[StacEntry]:
        root = root.absolute() if isinstance(root, Path) else root
        pending, visited = [root], {root}
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            while pending:
                locations, pending = pending, []
                for batch in itertools.batched(locations, 8 * _THREAD_COUNT):
                    is_remote = isinstance(batch[0], RemoteSource) and len(batch) > 1
                    results = (pool.map if is_remote else map)(self._try_request, batch)
                    for location, document in zip(batch, results, strict=True):
                        for entry in self._expand_document(location, document):
                            if isinstance(entry, StacEntry):
                                yield entry
                            elif entry not in visited:
                                visited.add(entry)
                                pending.append(entry)

    def read_item(self, item: pystac.Item) -> Iterator[StacEntry]:
        """Yield the entry of an item in memory, if it matches."""
        if not isinstance(item, pystac.Item):
            raise InputError(f"expected a path, a URL or a pystac.Item, got {type(item).__name__}")
        href = item.get_self_href()
        location = parse_source(href) if href else None
        document = item.to_dict(transform_hrefs=False)
        return self._parse_item(document, location or Path.cwd() / "item.json", location)

    def _try_request(self, location: Location) -> Document | InputError:
        try:
            return self._request_first_page(location)
        except InputError as error:
            return error

    def _request_first_page(self, location: Location, method: str = "GET") -> Document:
        """Read a document. A search gets those filters of `query` that its URL does not set."""
        if isinstance(location, Path) or location.is_s3:
            return self._request(location)
        url = urlsplit(location.url)
        if method == "GET" and not _SEARCH_PATH.search(url.path):
            return self._request(location)
        names = {name.replace("intersects", "bbox") for name, _ in parse_qsl(url.query)}
        filters: dict[str, Any] = self.query.get_search_parameters() | {"limit": _PAGE_SIZE}
        filters = {name: value for name, value in filters.items() if name not in names}
        parameters = ItemSearch(location.url, method=method, **filters).get_parameters()
        return self._request(location, {"method": method, "body": parameters}, parameters)

    def _request(
        self, location: Location, link: Document | None = None, parameters: Document | None = None
    ) -> Document:
        """Read a document, with the method, headers and body of `link`, and query `parameters`."""
        link = link or {}
        method = link.get("method", "GET").upper()
        try:
            if isinstance(location, Path) or location.is_s3:
                document = json.loads(_read_file(location))
            else:
                parameters = link.get("body") if method == "POST" else parameters
                text = self._io.request(location.url, method, link.get("headers"), parameters)
                document = json.loads(text.removeprefix("\ufeff"))
            if isinstance(document, dict):
                return document
            cause = "is not a JSON object"
        except APIError as error:
            status = getattr(error, "status_code", None)  # The response may quote the request.
            cause = f"cannot be read ({f'HTTP response code: {status}' if status else error})"
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
        except InputError as error:
            cause = str(error).removeprefix(f"{location}: ")
        except (ValueError, RecursionError) as error:
            cause = f"is not valid JSON ({error})"
        # This is raised outside `except`, because a chained error would show the signed URL.
        raise InputError(cause)

    def _expand_document(
        self, location: Location, document: Document | InputError
    ) -> Iterator[StacEntry | Location]:
        """Yield the items that a document holds, and the documents that it links to."""
        try:
            if isinstance(document, InputError):
                raise document
            if document.get("type") == "Feature":
                yield from self._parse_item(document, location, location)
            elif document.get("type") == "FeatureCollection":
                yield from self._read_pages(location, document)
            elif "stac_version" not in document:
                raise InputError("is not a STAC item, item collection or catalog")
            else:
                yield from self._expand_catalog(location, document)
        except _INVALID_DOCUMENT_ERRORS as error:
            yield StacEntry(location, error=f"{location}: {_describe_error(error)}")

    def _expand_catalog(
        self, location: Location, catalog: Document
    ) -> Iterator[StacEntry | Location]:
        links = _get_links(catalog, "item") + _get_links(catalog, "child")
        searches = _get_links(catalog, "search") if "conformsTo" in catalog else []
        if searches and all(link.get("method") == "POST" for link in searches):
            search = _resolve_href(searches[0]["href"], location)
            yield from self._read_pages(search, self._request_first_page(search, "POST"))
            return
        endpoints = searches or ([] if links else _get_links(catalog, "items"))
        for link in endpoints[:1] or links:
            try:
                yield _resolve_href(link["href"], location)
            except InputError as error:
                yield StacEntry(None, error=f"{location}: {error}")

    def _read_pages(self, location: Location, page: Document) -> Iterator[StacEntry]:
        """Yield the items of `page` and of the pages that follow it."""
        if (match_count := page.get("numberMatched") or 0) > MAX_INPUTS:
            raise InputError(
                f"{match_count:,} items exceed the limit of {MAX_INPUTS:,}; use --aoi or --datetime"
            )
        search = ItemSearch("", limit=_PAGE_SIZE, **self.query.get_search_parameters())
        body, requested = search.get_parameters(), set()
        while True:
            for feature in page["features"]:
                yield from self._parse_item(feature, location, None)
            if not (links := _get_links(page, "next")):
                return
            link, location = links[0], _resolve_href(links[0]["href"], location)
            if link.get("merge"):
                link["body"] = body | (link.get("body") or {})
            if (request := json.dumps(link)) in requested:
                if not page["features"]:
                    return
                raise InputError("its 'next' links form a cycle, so items may be missing")
            requested.add(request)
            page = self._request(location, link)

    def _parse_item(
        self, feature: Document, base: Location, document: Location | None
    ) -> Iterator[StacEntry]:
        """Yield the entry of an item that was read from `base`, if it matches."""
        entry = StacEntry(document)
        try:
            if "assets" not in feature:
                raise InputError("has a feature without assets, so it is not STAC")
            entry = StacEntry(document, str(feature["id"]), feature.get("collection"))
            # Without links, pystac cannot fetch the item's root or collection.
            item = pystac.Item.from_dict(feature | {"links": []}, None, None, False, False)
            if not self.query.matches(item):
                return
            hrefs = [asset.href for asset in self.query.select_assets(item)]
            self_links = _get_links(feature, "self") if document is None else []
            item_base = _resolve_href(self_links[0]["href"], base) if self_links else base
            files = tuple(_resolve_href(href, item_base) for href in hrefs)
            source = files[0] if len(files) == 1 else BandFiles(files)
            yield entry._replace(datetime=format_item_time(item), source=source)
        except _INVALID_DOCUMENT_ERRORS as error:
            name = f"{base}, item {entry.id}" if entry.id else base
            yield entry._replace(error=f"{name}: {_describe_error(error)}")


def _read_file(location: Location) -> bytes:
    """Return the contents of a local file or an S3 object."""
    if isinstance(location, Path):
        if (size := location.stat().st_size) > _MAX_DOCUMENT_BYTES:
            raise InputError(f"{size:,} bytes exceed the limit of {_MAX_DOCUMENT_BYTES:,}")
        return location.read_bytes()
    from .download import download_file

    with tempfile.TemporaryDirectory() as directory:
        download_file(location, path := Path(directory, "document.json"))
        return _read_file(path)
