"""Opening images as scenes: with Pillow for ordinary 8-bit files, and otherwise with GDAL."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from fred.structures.pixel_scaling import Bands, PixelScaling, ValueRange
from fred.utils.errors import InputError

from .camera_georeference import apply_camera_metadata
from .memory_scenes import (
    PILLOW_ERRORS,
    ArrayScene,
    PillowScene,
    PillowSource,
    open_pillow_image,
    read_image_size,
    to_hwc_image,
)
from .mosaic import MosaicScene
from .normalization import compute_stretch_ranges
from .scene import Scene
from .sources import BandFiles, RemoteSource, parse_source

MAX_SIDE = 500_000
_SAMPLED_IMAGE_COUNT, _PIXELS_PER_IMAGE = 64, 70_000
# TIFF and BigTIFF in both byte orders, PNG, JPEG and JPEG 2000
_GDAL_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\x89PNG", b"\xff\xd8", b"\0\0\0\x0cjP"
_HIGH_BIT_DEPTH_MODES = "I", "F"  # the first letter of Pillow's mode

Source = str | Path | RemoteSource | BandFiles | np.ndarray | bytes | bytearray | Image.Image


def open_scene(source: Source, scaling: PixelScaling | None = None) -> Scene:
    """Open a file, a URL or encoded bytes, or wrap an array or image. Only the header is read."""
    scaling = scaling or PixelScaling()
    if isinstance(source, bytes | bytearray):
        return _open_encoded(bytes(source), scaling)
    if isinstance(source, BandFiles):
        from .band_stack import BandStackScene

        return _check_size(BandStackScene(source, scaling))
    is_8_bit = isinstance(source, Image.Image) and source.mode[0] not in _HIGH_BIT_DEPTH_MODES
    if isinstance(source, Image.Image) and is_8_bit and (size := read_image_size(source)):
        return PillowScene(source, size, scaling)
    if not isinstance(source, str | os.PathLike | RemoteSource):
        return ArrayScene(to_hwc_image(np.asarray(source)), scaling)
    source = parse_source(source)
    if isinstance(source, Path):
        if not os.path.isfile(source):
            raise InputError(f"{source}: no such file")
        if size := read_image_size(source):
            return PillowScene(source, size, scaling)
    from .raster import RasterScene  # Loading GDAL would delay every detection on ordinary files.

    return _check_size(RasterScene(source, scaling))


def _open_encoded(data: bytes, scaling: PixelScaling) -> Scene:
    """Open the contents of an image file. GDAL reads a temporary copy."""
    if size := read_image_size(data):
        return PillowScene(data, size, scaling)
    # Other formats of GDAL, such as VRT, would let uploaded bytes select other files or URLs.
    if not data.startswith(_GDAL_SIGNATURES):
        raise InputError("the image: its bytes are not JPEG, PNG, BMP, WebP, TIFF or JPEG 2000")
    directory = tempfile.TemporaryDirectory()
    path = Path(directory.name, "image")
    path.write_bytes(data)
    try:
        scene = open_scene(path, scaling)
    except InputError as error:
        directory.cleanup()
        raise InputError(str(error).replace(str(path), "the image")) from error
    scene.name = "the image"
    weakref.finalize(scene, directory.cleanup)
    return scene


def open_scene_with_camera(source: Source, scaling: PixelScaling | None = None) -> Scene:
    """Open a scene for detection: one without a georeference gets that of its camera metadata.

    Training uses `open_scene`, because labels of overlapping photos are in each photo's pixels.
    """
    scene = open_scene(source, scaling)
    if isinstance(source, str | os.PathLike):
        source = parse_source(source)
    if scene.georeference is None and isinstance(source, PillowSource | bytearray):
        source = bytes(source) if isinstance(source, bytearray) else source
        with suppress(*PILLOW_ERRORS), open_pillow_image(source) as image:
            apply_camera_metadata(scene, image)
    return scene


def open_mosaic(sources: Sequence[Source], scaling: PixelScaling | None = None) -> Scene:
    """Open adjacent or overlapping georeferenced rasters as one scene."""
    scenes = []
    for source in sources:
        with open_scene(source, scaling) as scene:  # The first read reopens its file.
            scenes.append(scene)
    if not scenes:
        raise InputError("the list of rasters to merge is empty")
    return scenes[0] if len(scenes) == 1 else _check_size(MosaicScene(scenes))


def _check_size(scene: Scene) -> Scene:
    if (side := max(scene.size)) > MAX_SIDE:
        scene.close()
        raise InputError(f"{scene.name}: a side of {side:,} px is over the {MAX_SIDE:,} limit")
    return scene


def _compute_dataset_ranges(paths: Sequence[str], bands: Bands, band_count: int) -> np.ndarray:
    """Return (band_count, 2) value ranges from the inliers of evenly spaced `paths`."""
    samples = []
    for path in paths[:: max(len(paths) // _SAMPLED_IMAGE_COUNT, 1)]:
        with open_scene(path, PixelScaling(bands)) as scene:
            values = scene.sample_inliers()
        indices = np.random.default_rng(0).permutation(len(values))[:_PIXELS_PER_IMAGE]
        samples.append(np.broadcast_to(values[indices], (len(indices), band_count)))
    return compute_stretch_ranges(np.concatenate(samples))


def choose_scaling(
    paths: Sequence[str],
    bands: Bands,
    value_range: ValueRange | tuple[ValueRange, ...] | None = None,
) -> PixelScaling:
    """Return the bands and per-band value ranges for a model trained on the images in `paths`.

    Args:
        value_range: one range for all bands, or one for each. By default, the ranges are
            percentiles of the valid pixels in the images that are not 8-bit.
    """
    requested = PixelScaling(bands or None, value_range)
    bands, high_bit_depth_paths = requested.bands, []
    for path in paths:
        with open_scene(path, requested) as scene:
            scene.check_default_bands()
            if not scene.is_8_bit:
                high_bit_depth_paths.append(path)
            if bands == "all":  # The first image determines the band indices.
                bands = scene.bands
            if requested.bands == "all" and scene.bands != bands:
                raise InputError(f"{path}: has bands {scene.bands}, but {paths[0]} has {bands}")
    band_count = len(bands) if bands else 3
    if requested.value_range is not None:
        ranges = np.reshape(requested.value_range, (-1, 2))
        if len(ranges) not in (1, band_count):
            raise InputError(f"value_range has {len(ranges)} ranges for {band_count} bands")
    elif high_bit_depth_paths:
        ranges = _compute_dataset_ranges(high_bit_depth_paths, bands, band_count)
    else:
        return PixelScaling(bands)
    return PixelScaling(bands, tuple(map(tuple, np.resize(ranges, (band_count, 2)))))
