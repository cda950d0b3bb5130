"""Band selection: the color of each band, alpha detection, and the bands to read."""

import re
from collections.abc import Sequence

import numpy as np

from fred.structures.pixel_scaling import MAX_BANDS, Bands
from fred.utils.errors import InputError

_OPAQUE_VALUES = (1, 255, 32767, 65535)  # the maximum alpha of each dtype
RGB = ("red", "green", "blue")
_OTHER = "other"  # a band that is known not to be red, green or blue

_OTHER_NAME = re.compile(
    r"\b(n|[nt]?ir|[sml]wir|re|\w*infra\w*|\w*edge|thermal|coastal|aerosol|deep|yellow)\b"
)
_WAVELENGTH = re.compile(r"(\d+(?:\.\d+)?)\s*(nm|nanomet|[uµμ]m|micro)")
_NANOMETERS = {"blue": (450, 520), "green": (520, 590), "red": (620, 690)}
# A satellite's band code, alone or in a file name: B2, B02, B8A, SR_B2, T33UUP_B02_10m.
_BAND_CODE = re.compile(r"(?<![a-z0-9])b0?(\d\d?a?)(?![a-z0-9])")
_SENTINEL_COLORS = {"2": "blue", "3": "green", "4": "red"}  # also Landsat 8 and 9
_LANDSAT_TM_COLORS = {"1": "blue", "2": "green", "3": "red"}  # Landsat 4, 5 and 7
_LANDSAT_TM_CODES = {"1", "2", "3", "4", "5", "7"}


def _parse_band_name(description: str) -> str | None:
    """Return the color that a lowercase description names, or None if it names none."""
    words = re.findall(r"[a-z]+", description)
    if _OTHER_NAME.search(" ".join(words)):
        return _OTHER
    colors = [color for color in RGB if color in words or description == color[0]]
    if len(colors) == 1:
        return colors[0]
    if match := _WAVELENGTH.search(description):
        nanometers = float(match[1]) * (1 if match[2][0] == "n" else 1000)
        matches = (color for color, (low, high) in _NANOMETERS.items() if low <= nanometers < high)
        return next(matches, _OTHER)
    return None


def _parse_band_codes(descriptions: Sequence[str]) -> list[str | None]:
    """Return the color of each band whose lowercase description is a Sentinel-2 or Landsat code."""
    codes = [match[1] if (match := _BAND_CODE.search(text)) else None for text in descriptions]
    unique_codes = set(filter(None, codes))
    colors = _LANDSAT_TM_COLORS if unique_codes == _LANDSAT_TM_CODES else _SENTINEL_COLORS
    if unique_codes == {str(n + 1) for n in range(len(unique_codes))}:
        # b1, b2, and so on are generic names for the bands of any sensor.
        if len(unique_codes) <= 4:
            return [None] * len(codes)
        if not any(re.search(r"b0\d|sr_b6", text) for text in descriptions):
            colors = {}
    return [code and colors.get(code, _OTHER) for code in codes]


def identify_bands(descriptions: Sequence[str | None], tags: Sequence[str]) -> list[str | None]:
    """Return the color of each band: "red", "green", "blue", "other", or None if it is unknown.

    Descriptions take precedence, since GDAL tags three 8-bit bands as red, green and blue by
    default.

    Args:
        tags: the names of the bands' GDAL color interpretations.
    """
    texts = [(text or "").strip().lower() for text in descriptions]
    colors = [_parse_band_name(text) for text in texts]
    for fallback in _parse_band_codes(texts), [_parse_band_name(tag.lower()) for tag in tags]:
        if not find_rgb_bands(colors):
            colors = [color or other for color, other in zip(colors, fallback, strict=True)]
    return colors


def find_rgb_bands(colors: Sequence[str | None]) -> list[int]:
    """Return the 1-based indices of the red, green and blue bands, or [] if one is missing."""
    return [colors.index(color) + 1 for color in RGB] if set(RGB) <= set(colors) else []


def is_transparency(values: np.ndarray) -> bool:
    """Return whether most nonzero `values` of a band tagged as alpha are fully opaque.

    A fourth band is often tagged as alpha although it holds infrared.
    """
    nonzero = values[values > 0]
    return bool(np.isin(nonzero, _OPAQUE_VALUES).sum() >= nonzero.size / 2)


def select_bands(
    name: str, requested: Bands, band_count: int, rgb_bands: Sequence[int], alpha_band: int | None
) -> list[int]:
    """Return the 1-based indices of the bands to read from the image called `name`.

    Args:
        rgb_bands: the indices of red, green and blue, or [] if the image does not identify them.
    """
    others = [band for band in range(1, band_count + 1) if band not in (alpha_band, *rgb_bands)]
    bands = [*rgb_bands, *others]
    if requested is None:
        return bands[:3] if len(bands) >= 3 else bands[:1]
    if requested == "all":
        if len(bands) > MAX_BANDS:
            raise InputError(
                f"{name}: has {len(bands)} bands; select up to {MAX_BANDS} with --bands"
            )
        return bands
    if max(requested) > band_count:
        raise InputError(
            f"{name}: no band {max(requested)}; it has {band_count}. "
            f"Use --bands to select its equivalents of bands {','.join(map(str, requested))}"
        )
    return list(requested)
