"""Text files that list inputs.

A line is a path or a URL. `INPUT#scene=NAME` selects one scene of a list or a STAC document, so a
failed scene can be named without its signed URL.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from fred.imagery.sources import RemoteSource, parse_source
from fred.labels.formats.parsing import read_lines
from fred.utils.errors import InputError

LIST_SUFFIXES = {".list", ".lst", ".txt"}
_SELECTOR, _OMITTED_QUERY = "#scene=", "#query-omitted"
# The parameters of a STAC API search, which hold no credentials.
_SEARCH_PARAMETER = re.compile(
    r"bbox|collections|datetime|fields|filter(-crs|-lang)?|ids|intersects|limit|q|query|sortby"
)


class Failure(NamedTuple):
    message: str
    reference: str  # the lines of a list that name the input
    key: str | None = None  # None if the input could not be listed


class ListLine(NamedTuple):
    source_location: str  # "file:line"
    text: str
    selector: str | None


def read_list(path: Path) -> Iterator[ListLine]:
    for source_location, line in read_lines(path):
        if "\0" in line:
            raise InputError(f"{source_location}: is not UTF-8 text; save it as UTF-8")
        if line[0] == line[-1] and line[0] in "\"'":
            line = line[1:-1].strip()
        text, _, selector = line.partition(_SELECTOR)
        if text:
            yield ListLine(source_location, text, unquote(selector) or None)


def resolve_line(text: str, directory: Path) -> Path | RemoteSource:
    """Return the input that a line names. A path is relative to `directory` or the working one."""
    if isinstance(source := parse_source(text), RemoteSource):
        if text.endswith(_OMITTED_QUERY):
            raise InputError(f"{source}: its query was not stored; pass the full URL")
        return source
    # The list is UTF-8 in any locale, and so are the names of its files.
    path = Path(os.path.expanduser(os.fsdecode(str(source).encode(errors="surrogateescape"))))
    spellings = dict.fromkeys([path, Path(str(path).replace("\\", "/"))])
    candidates = (base / name for name in spellings for base in (directory, Path()))
    paths = [candidate for candidate in dict.fromkeys(candidates) if os.path.exists(candidate)]
    if len(paths) > 1 and not os.path.samefile(*paths[:2]):
        raise InputError(f"{text} may be {paths[0]} or ./{paths[1]}; use an absolute path")
    return paths[0] if paths else directory / path


def format_reference(source: Path | RemoteSource) -> str:
    """Return a line that names `source`, without any credentials."""
    if isinstance(source, Path):
        text = str(source.absolute())
        is_verbatim = text.isprintable() and text == text.strip() and _SELECTOR not in text
        return text if is_verbatim else source.absolute().as_uri()
    if source.is_s3:  # A line break in a key must not start another line.
        return re.sub(r"[\r\n]", lambda match: quote(match[0]), str(source))
    url = urlsplit(source.url)
    parameters = parse_qsl(url.query, keep_blank_values=True, errors="surrogateescape")
    is_search = url.path.rstrip("/").endswith(("/search", "/items"))
    kept = [pair for pair in parameters if is_search and _SEARCH_PARAMETER.fullmatch(pair[0])]
    others = urlencode([p for p in parameters if p not in kept], errors="surrogateescape")
    # Without a parameter that is not a signature, the URL may name another object.
    is_same_object = RemoteSource(f"{source}?{others}").identity == str(source)
    query = f"?{urlencode(kept, safe=',:/', errors='surrogateescape')}" if kept else ""
    return f"{source}{query}{'' if is_same_object else _OMITTED_QUERY}"


def has_secrets(source: Path | RemoteSource) -> bool:
    """Return whether `format_reference` omits a part of `source`."""
    if isinstance(source, Path) or source.is_s3:
        return False
    full, public = urlsplit(source.url), urlsplit(format_reference(source))
    is_same_query = parse_qsl(full.query) == parse_qsl(public.query)
    return bool(public.fragment) or full.netloc != public.netloc or not is_same_query


def add_selector(reference: str, selector: str | None) -> str:
    """Return a line that names the scene `selector` of the list or STAC document `reference`."""
    if selector is None:
        return reference
    return (
        reference.removesuffix(_OMITTED_QUERY) + _SELECTOR + quote(selector, ":/", errors="replace")
    )


def format_line_reference(line: ListLine, list_path: Path) -> str:
    """Return the reference of a line that gave no scene: its input if possible, else its list."""
    if line.text.endswith(_OMITTED_QUERY):
        return format_reference(parse_source(line.text)).partition("#")[0] + _OMITTED_QUERY
    try:
        source = resolve_line(line.text, list_path.parent)
    except InputError:
        return format_reference(list_path)
    return add_selector(format_reference(source), line.selector)
