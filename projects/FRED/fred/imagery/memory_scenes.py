"""In-memory scenes: arrays, and ordinary 8-bit images decoded by Pillow."""

import functools
import io
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps

from fred.structures.pixel_scaling import PixelScaling
from fred.utils.errors import InputError

from .bands import is_transparency, select_bands
from .nodata import ValueSample
from .scene import Scene
from .sidecars import has_georeference_file
from .windows import Pixels, Window

_PILLOW_FORMATS = ["JPEG", "PNG", "BMP", "WEBP"]
_MAX_PILLOW_PIXELS = 64_000_000  # GDAL reads larger images window by window.
_PNG_BIT_DEPTH_OFFSET = 24
PILLOW_ERRORS = OSError, SyntaxError, ValueError, Image.DecompressionBombError

PillowSource = Path | bytes | Image.Image


def to_hwc_image(source: ArrayLike) -> np.ndarray:
    """Convert an (H, W) or (H, W, C) array to (H, W, C). Raise `InputError` for other input."""
    array = np.asarray(source)
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not array.size or array.dtype.kind not in "uif":
        raise InputError(f"expected a numeric H x W x C image, got {array.dtype} {array.shape}")
    if array.shape[0] <= 4 < array.shape[2]:
        raise InputError(f"expected an H x W x C image, got channels first: {array.shape}")
    return array


class ArrayScene(Scene):
    """An (H, W, C) array. If it is 8-bit, the last of two or four channels may be alpha."""

    def __init__(self, array: np.ndarray, scaling: PixelScaling) -> None:
        size = array.shape[1], array.shape[0]
        super().__init__("the array", size, array.dtype == np.uint8, scaling)
        self.array = array

    @functools.cached_property
    def _alpha_band(self) -> int | None:
        count = self.array.shape[2]
        is_possible = self.is_8_bit and count in (2, 4) and not self.scaling.selects_band(count)
        return count if is_possible and self._has_alpha_values() else None

    def _has_alpha_values(self) -> bool:
        return is_transparency(self.array[..., -1])

    @functools.cached_property
    def bands(self) -> list[int]:
        band_count = self.array.shape[2]
        return select_bands(self.name, self.scaling.bands, band_count, [], self._alpha_band)

    @property
    def _has_tagged_nodata(self) -> bool:
        return not self.is_8_bit or self._alpha_band is not None

    def _read_stored(self, window: Window, level: int) -> Pixels:
        values = self.array[window.slices]
        valid = values[..., -1] > 0 if self._alpha_band else None
        indices = [band - 1 for band in self.bands]
        is_identity = indices == [*range(values.shape[2])]
        return Pixels(values if is_identity else values[..., indices], valid)


class InputScene(ArrayScene):
    """(H, W, C) values from `Scene.read`, which are already scaled and are read unchanged."""

    def __init__(self, values: np.ndarray, gsd: float | None = None) -> None:
        count = values.shape[2]
        super().__init__(values, PixelScaling(range(1, count + 1), ((0, 255),) * count))
        self.gsd, self._border_fills = gsd, ()
        self._value_sample = ValueSample([], [], values[0, :0])


class PillowScene(ArrayScene):
    """An 8-bit image with its EXIF orientation applied. It is decoded on the first read."""

    def __init__(self, source: PillowSource, size: tuple[int, int], scaling: PixelScaling) -> None:
        name = str(source) if isinstance(source, Path) else "the image"
        Scene.__init__(self, name, size, True, scaling)
        self._source = source

    @property
    def files(self) -> list[Path]:
        return [self._source] if isinstance(self._source, Path) else []

    def _has_alpha_values(self) -> bool:
        return True

    @functools.cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        try:
            with open_pillow_image(self._source) as image:
                if _get_orientation(image) != 1:
                    image = ImageOps.exif_transpose(image)
                mode = "RGBA" if image.has_transparency_data else "RGB"
                return np.asarray(image if image.mode == mode else image.convert(mode))
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"{self.name}: cannot be read as an image ({error})") from error


def open_pillow_image(source: PillowSource) -> AbstractContextManager[Image.Image]:
    """Read the header of an image. The context does not close an image that is passed in."""
    if isinstance(source, Image.Image):
        return nullcontext(source)
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with warnings.catch_warnings(action="ignore"):  # for large sizes and malformed EXIF data
        return Image.open(file, formats=_PILLOW_FORMATS)


def _get_orientation(image: Image.Image) -> int:
    # If a PNG's header has no EXIF data, `getexif` decodes the full image to search for it.
    return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def _read_bit_depth(source: PillowSource, image: Image.Image) -> int:
    if isinstance(source, Image.Image) or image.format != "PNG":
        return 8
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        return file.read(32)[_PNG_BIT_DEPTH_OFFSET]


def read_image_size(source: PillowSource) -> tuple[int, int] | None:
    """Return the displayed width and height of an image, or None if GDAL must read the file."""
    try:
        with open_pillow_image(source) as image:
            bit_depth = _read_bit_depth(source, image)
            (width, height), orientation = image.size, _get_orientation(image)
    except PILLOW_ERRORS:
        return None
    is_large = width * height > _MAX_PILLOW_PIXELS and orientation == 1
    is_georeferenced = isinstance(source, Path) and has_georeference_file(source)
    if bit_depth > 8 or is_large or is_georeferenced:
        return None
    return (height, width) if 5 <= orientation <= 8 else (width, height)
