"""Scenes read through GDAL: GeoTIFFs and high-bit-depth, multiband, large or remote images."""

import functools
import hashlib
import os
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import MaskFlags

from fred.structures.pixel_scaling import MAX_BANDS, PixelScaling
from fred.utils.errors import InputError

from .bands import RGB, find_rgb_bands, identify_bands, is_transparency, select_bands
from .gdal_api import fetch_headers
from .gdal_files import CACHE_BYTES, GdalFile
from .georeference_reader import UnusableGeoreferenceError, find_georeference
from .scene import Scene
from .sidecars import find_projection_file, find_world_file
from .sources import RemoteSource, parse_source
from .vrt import list_dependencies
from .windows import Pixels, Window, plan_patch_windows

_MAX_BLOCK_WIDTH = 4096  # A file with wider blocks is stored in strips, not in tiles.


def _describe_remote_file(remote_file: GdalFile) -> object:
    """Return a value that changes with the content of a remote raster."""
    source = remote_file.source
    assert isinstance(source, RemoteSource)

    def describe_dataset(dataset: Any) -> object:
        headers = fetch_headers(source.gdal_path)
        if validator := headers.get("etag") or headers.get("last-modified"):
            return source.identity, validator, repr(dataset.profile)
        # Without a validator: the metadata, the last block's offset and the corner pixels.
        rows, columns = (np.subtract(dataset.shape, 1) // dataset.block_shapes[0]).tolist()
        end = dataset.get_tag_item(f"BLOCK_OFFSET_{columns}_{rows}", "TIFF", bidx=dataset.count)
        windows = plan_patch_windows((dataset.width, dataset.height), 64, 2)
        corners = b"".join(dataset.read(1, window=window.slices) for window in windows)
        metadata = repr((dataset.profile, dataset.tags(), end))
        return source.identity, metadata, hashlib.sha256(corners).hexdigest()

    return remote_file.apply(describe_dataset)


class RasterScene(Scene):
    """A file or a URL that is read window by window."""

    def __init__(self, source: Path | RemoteSource, scaling: PixelScaling) -> None:
        super().__init__(str(source), (0, 0), True, scaling)
        self._file = GdalFile(source)
        self._path = source if isinstance(source, Path) else None
        try:
            self._file.apply(self._read_header)
        except InputError:
            self.close()
            raise

    def _read_header(self, dataset: Any) -> None:
        if not dataset.count or "complex" in dataset.dtypes[0]:
            raise InputError(f"{self.name}: has no bands with a real-valued dtype")
        self.size, self._band_count = (dataset.width, dataset.height), dataset.count
        tags = [tag.name for tag in dataset.colorinterp]
        descriptions = dataset.descriptions
        self._band_names = [text or tag for text, tag in zip(descriptions, tags, strict=True)]
        self._band_colors = identify_bands(descriptions, tags)
        self._rgb_bands = [] if tags[0] == "palette" else find_rgb_bands(self._band_colors)
        self._tagged_alpha = tags.index("alpha", 1) + 1 if "alpha" in tags[1:] else None
        self._is_white_zero = dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
        self._palette = None
        if tags[0] == "palette" and dataset.dtypes[0] in ("uint8", "uint16"):
            entries = dataset.colormap(1)
            self._palette = np.zeros((np.iinfo(dataset.dtypes[0]).max + 1, 4), np.uint8)
            self._palette[list(entries)] = list(entries.values())
            self._band_count, self._tagged_alpha = 3, None
        selected = dataset.indexes if self.scaling.bands == "all" else self._rgb_bands or [1]
        if isinstance(self.scaling.bands, tuple):
            selected = self.bands
        dtypes = {dataset.dtypes[band - 1] for band in selected}
        self.is_8_bit = self._palette is not None or dtypes == {"uint8"}
        try:
            if georeference := find_georeference(dataset, self.name, self._path):
                self._set_georeference(georeference)
        except UnusableGeoreferenceError as reason:
            self.warnings.append(f"{reason}, so results are in pixels")

    @functools.cached_property
    def _alpha_band(self) -> int | None:
        """The index of the band that is tagged as alpha, if its values are transparency."""
        band = self._tagged_alpha
        if band is None or self.scaling.selects_band(band):
            return None

        def has_transparency(dataset: Any) -> bool:
            if dataset.driver in ("PNG", "WEBP"):
                return True
            for count in (4, 16):  # The first few patches may all be fully transparent.
                windows = plan_patch_windows(self.size, 128, count)
                values = np.array([dataset.read(band, window=window.slices) for window in windows])
                if values.any():
                    break
            return is_transparency(values)

        return band if self._file.apply(has_transparency) else None

    @functools.cached_property
    def bands(self) -> list[int]:
        requested = self.scaling.bands
        # Checking the alpha band reads pixels, so it is done only if it can change the choice.
        can_change = requested == "all" or (requested is None and self._band_count <= 3)
        alpha = self._alpha_band if can_change else self._tagged_alpha
        return select_bands(self.name, requested, self._band_count, self._rgb_bands, alpha)

    def check_default_bands(self) -> None:
        if self.scaling.bands is not None or self._palette is not None or len(self.bands) < 3:
            return
        colors = [self._band_colors[band - 1] for band in self.bands]
        if any(color not in (None, expected) for color, expected in zip(colors, RGB, strict=True)):
            raise InputError(
                f"{self.name}: its band names ({', '.join(self._band_names[:MAX_BANDS])}) do not "
                "identify red, green and blue; select the bands with --bands, e.g. --bands 1,2,3"
            )

    @functools.cached_property
    def _levels(self) -> list[tuple[int, int]]:
        levels = range(self._file.apply(lambda dataset: len(dataset.overviews(1))) + 1)
        return [self._file.apply(lambda dataset: dataset.shape[::-1], level) for level in levels]

    @functools.cached_property
    def _row_bytes(self) -> int:
        """The bytes that GDAL decodes to read any part of one row, or 0 if the file is tiled."""

        def get_row_bytes(dataset: Any) -> int:
            if dataset.driver == "VRT" and (sources := dataset.files[1:]):
                with suppress(InputError), closing(GdalFile(parse_source(sources[0]))) as source:
                    return source.apply(get_row_bytes)  # The first source is representative.
            pixel_bytes = dataset.count * np.dtype(dataset.dtypes[0]).itemsize
            is_striped = dataset.block_shapes[0][1] > _MAX_BLOCK_WIDTH
            return dataset.width * pixel_bytes if is_striped else 0

        return self._file.apply(get_row_bytes)

    def _needs_full_rows(self, row_count: float) -> bool:
        return self.size[0] > _MAX_BLOCK_WIDTH and row_count * self._row_bytes > CACHE_BYTES / 2

    @property
    def _has_tagged_nodata(self) -> bool:
        flags = self._file.apply(lambda dataset: dataset.mask_flag_enums[0])
        has_mask = MaskFlags.all_valid not in flags
        return has_mask or bool(self._alpha_band) or self._palette is not None or not self.is_8_bit

    def _read_stored(self, window: Window, level: int) -> Pixels:
        bands, alpha, slices = self.bands, self._alpha_band, window.slices

        def read_pixels(dataset: Any) -> Pixels:
            if self._palette is not None:
                colors = self._palette[dataset.read(1, window=slices)]
                pixels = Pixels(colors[..., np.subtract(bands, 1)], colors[..., 3] > 0)
            else:
                pixels = Pixels(self._read_values(dataset, bands, slices), None)
            if alpha:
                pixels = pixels.apply_mask(dataset.read(alpha, window=slices) > 0)
            flags = dataset.mask_flag_enums[0]
            if MaskFlags.all_valid in flags or MaskFlags.alpha in flags:
                return pixels
            # A pixel is nodata only where every band is.
            data_bands = [band for band in dataset.indexes if band != alpha]
            mask_bands = [1] if MaskFlags.per_dataset in flags else data_bands
            return pixels.apply_mask(dataset.read_masks(mask_bands, window=slices).any(0))

        return self._file.apply(read_pixels, level)

    def _read_values(self, dataset: Any, bands: list[int], slices: Any) -> np.ndarray:
        if len(set(dataset.dtypes)) == 1:
            values = dataset.read(bands, window=slices).transpose(1, 2, 0)
        else:  # A VRT may mix pixel types.
            values = np.dstack([dataset.read(band, window=slices) for band in bands])
        if self._is_white_zero:
            return 1 - values if values.dtype.kind == "f" else ~values
        return values

    @property
    def files(self) -> list[Path]:
        if self._path is None:
            return []
        sidecars = find_world_file(self._path), find_projection_file(self._path)
        paths = dict.fromkeys(filter(None, sidecars))
        pending = [self._path]
        while pending:  # A VRT lists its sources, which may be VRTs with further sources.
            if (path := pending.pop()) in paths:
                continue
            paths[path] = None
            if path == self._path or path.suffix.lower() == ".vrt":
                is_open = path == self._path and self._file.is_open
                with nullcontext(self._file) if is_open else closing(GdalFile(path)) as gdal_file:
                    names = gdal_file.apply(lambda dataset: dataset.files[1:])
                pending += [Path(name).resolve() for name in names if os.path.isfile(name)]
        return list(paths)

    def _describe_sources(self) -> list[object]:
        source = self._file.source
        if isinstance(source, RemoteSource):
            return [_describe_remote_file(self._file)]
        state = super()._describe_sources()
        for dependency in list_dependencies(source):
            if isinstance(dependency, RemoteSource):
                with closing(GdalFile(dependency)) as gdal_file:
                    state.append(_describe_remote_file(gdal_file))
        return state

    def close(self) -> None:
        super().close()
        self._file.close()
