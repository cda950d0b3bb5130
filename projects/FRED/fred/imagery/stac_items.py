"""STAC items: their time, their footprint and the assets to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pystac
import shapely
import shapely.geometry
from pystac.utils import datetime_to_str, str_to_datetime
from pystac_client import ItemSearch

from fred.utils.errors import InputError

from .bands import RGB
from .listing import IMAGE_SUFFIXES
from .sources import parse_source

_PREVIEW_ROLES = {"thumbnail", "overview", "graphic", "metadata"}

type TimeRange = tuple[datetime | None, datetime | None]  # None is an open end.


def _convert_to_utc(time: datetime) -> datetime:
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def parse_time_range(text: str) -> TimeRange:
    """Parse a time, a year, a month, a day, or a range of them, as pystac-client does."""
    try:
        parts = ItemSearch("", datetime=text.strip()).get_parameters()["datetime"].split("/")
        # pystac-client ends a day at 23:59:59, which omits the fractional times of that second.
        parts[-1] = parts[-1].replace("T23:59:59Z", "T23:59:59.999999Z")
        start, end = (
            None if part == ".." else _convert_to_utc(str_to_datetime(part.upper()))
            for part in (parts[0], parts[-1])
        )
    except Exception as error:  # pystac-client raises no narrower type.
        raise InputError(
            f"--datetime: expected a date or a range such as 2026-05-01/2026-06-30, got {text!r}"
        ) from error
    if start and end and start > end:
        raise InputError(f"--datetime: the range {text!r} ends before it starts")
    return start, end


def get_time_range(item: pystac.Item) -> tuple[datetime, datetime]:
    """Return the start and the end of an item's acquisition."""
    metadata = item.common_metadata
    start, end = metadata.start_datetime or item.datetime, metadata.end_datetime or item.datetime
    assert start is not None and end is not None  # pystac rejects an item without a time.
    return _convert_to_utc(start), _convert_to_utc(end)


def format_item_time(item: pystac.Item) -> str:
    """Return an item's time, or else the start of its range, as ISO 8601 text in UTC."""
    return datetime_to_str(_convert_to_utc(item.datetime or get_time_range(item)[0]))


def _is_raster(asset: pystac.Asset) -> bool:
    if _PREVIEW_ROLES.intersection(asset.roles or ()):
        return False
    has_image_type = (asset.media_type or "").startswith("image/")
    return has_image_type or parse_source(asset.href).suffix.lower() in IMAGE_SUFFIXES


def _get_common_names(asset: pystac.Asset) -> list[str | None]:
    """Return the common name of each band, from the fields of STAC 1.1 or 1.0."""
    fields = asset.to_dict()
    bands = fields.get("bands") or fields.get("eo:bands") or [fields]
    return [band.get("eo:common_name") or band.get("common_name") for band in bands]


def _choose_default_assets(assets: dict[str, pystac.Asset]) -> Sequence[str]:
    """Return the visual asset, or else red, green and blue, or else the only raster, or none."""
    if "visual" in assets:
        return ["visual"]
    rasters = [key for key, asset in assets.items() if key != "thumbnail" and _is_raster(asset)]
    visual = [key for key in rasters if "visual" in (assets[key].roles or ())]
    if len(visual) == 1:
        return visual
    if set(RGB) <= assets.keys():
        return RGB
    colors = [[key for key in rasters if _get_common_names(assets[key]) == [c]] for c in RGB]
    if all(len(keys) == 1 for keys in colors):
        return [keys[0] for keys in colors]
    return rasters if len(rasters) == 1 else []


@dataclass
class ItemQuery:
    """Selects items and their assets."""

    assets: Sequence[str] = ()  # their keys, in the order of the bands
    time_range: TimeRange | None = None
    area: shapely.Geometry | None = None  # in WGS 84

    def matches(self, item: pystac.Item) -> bool:
        (start, end), (first, last) = get_time_range(item), self.time_range or (None, None)
        if (first and end < first) or (last and start > last):
            return False
        if self.area is None or not item.geometry:
            return True
        footprint = shapely.make_valid(shapely.geometry.shape(item.geometry))
        # A footprint that was not split at the antimeridian does not contain its raster.
        left, _, right, _ = shapely.bounds(shapely.get_parts(footprint)).T
        is_unsplit = (right - left > 180) | (right > 180) | (left < -180)
        return bool(is_unsplit.any()) or self.area.intersects(footprint)

    def select_assets(self, item: pystac.Item) -> list[pystac.Asset]:
        keys = self.assets or _choose_default_assets(item.assets)
        missing = [key for key in keys if key not in item.assets]
        if missing or not keys:
            cause = f"no asset {missing[0]!r}" if missing else "no single visual asset"
            raise InputError(f"has {cause}; use --asset with {', '.join(item.assets) or 'none'}")
        return [item.assets[key] for key in keys]

    def get_search_parameters(self) -> dict[str, Any]:
        """Return the filters as parameters of a STAC API request."""
        parameters: dict[str, Any] = {}
        if self.time_range and any(self.time_range):
            parameters["datetime"] = self.time_range
        if self.area is not None:
            parameters["bbox"] = self.area.bounds
        return parameters
