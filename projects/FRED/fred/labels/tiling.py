"""Tiling of samples, for `fred split` and for the trainer's tile cache."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from pathlib import Path

import cv2
import numpy as np
import shapely
from tqdm import tqdm

from fred.geometry import compute_enclosing_corners
from fred.imagery.images import open_scene
from fred.imagery.normalization import to_rgb
from fred.imagery.resolution import compute_working_size
from fred.imagery.windows import Window, plan_devkit_windows
from fred.structures.pixel_scaling import PixelScaling, get_fill_color
from fred.structures.sample import TRUNCATED, LabelType, Sample
from fred.utils.files import create_atomic_path
from fred.utils.resources import get_thread_count

_MIN_VISIBLE_FRACTION = 0.7  # As in the DOTA devkit, an object at or below this is truncated.
HIGH_BIT_DEPTH_SCALE = 257  # Floating-point tiles are multiplied by this and stored as uint16.
MAX_SPLIT_SCALE = 16
_TILES_PER_JOB = 32


@dataclass(kw_only=True)
class LabeledTile(Sample):
    """The sample of one tile, with the parameters for reading its pixels from its scene.

    Its `image` is the file in which those pixels are saved.
    """

    scene_file: Path
    scene_size: tuple[int, int]  # The scene is resampled to this size, which `window` refers to.
    window: Window
    scaling: PixelScaling


def crop_objects[AnySample: Sample](sample: AnySample, region: shapely.Geometry) -> AnySample:
    """Return the objects that are visible in `region`.

    An object that is mostly visible keeps its unclipped polygon, which is its true shape. Any other
    becomes the rectangle of its visible part, and gets the difficulty `TRUNCATED`.
    """
    shapely.prepare(region)
    polygons = sample.get_polygons()
    intersects = shapely.intersects(region, polygons)
    sample, polygons = sample.select(intersects), polygons[intersects]
    crossing = np.flatnonzero(~shapely.contains(region, polygons))
    parts = shapely.intersection(polygons[crossing], region)
    visible = np.ones(len(polygons))
    visible[crossing] = shapely.area(parts) / shapely.area(polygons[crossing]).clip(min=1e-9)
    truncated = visible <= _MIN_VISIBLE_FRACTION
    sample.corners[truncated] = compute_enclosing_corners(parts[truncated[crossing]])
    sample.difficulty[truncated], sample.label_types[truncated] = TRUNCATED, LabelType.ORIENTED
    return sample.select(visible > 1e-6)


def resample_labels(sample: Sample, size: tuple[int, int]) -> Sample:
    """Return the labels of the image after resampling it to `size` (width, height)."""
    x, y = np.divide(size, sample.size)
    area = None if sample.area is None else shapely.transform(sample.area, lambda xy: xy * (x, y))
    shorter_side = min(max(sample.aspect, 1) / x, max(1 / sample.aspect, 1) / y)
    return replace(
        sample,
        corners=sample.corners * (x, y),
        size=size,
        area=area,
        gsd=sample.gsd * shorter_side if sample.gsd else None,
        aspect=sample.aspect * y / x,
    )


def rescale_to_square_pixels(sample: Sample) -> Sample:
    """Return the labels after resampling the image to square ground pixels."""
    return resample_labels(sample, compute_working_size(sample.size, sample.gsd, sample.aspect))


def plan_tiles(
    sample: Sample, tile_size: int, overlap: int, scale: float, scaling: PixelScaling
) -> list[LabeledTile]:
    """Return the DOTA devkit's tiles at one `scale`, except those outside the labeled area.

    No pixels are read. Set each tile's `image`, then call `write_tiles`.
    """
    assert sample.image is not None
    size = compute_working_size(sample.size, sample.gsd, sample.aspect, scale=scale)
    scaled = resample_labels(sample, size)
    full_image = LabeledTile(
        **{field.name: getattr(scaled, field.name) for field in fields(Sample)},
        scene_file=sample.image,
        scene_size=size,
        window=Window(0, 0, *size),
        scaling=scaling,
    )
    index = shapely.STRtree(shapely.polygons(full_image.corners))
    tiles = []
    for window in plan_devkit_windows(size, tile_size, overlap):
        window_box, origin = shapely.box(*window), np.array(window[:2])
        region = window_box if full_image.area is None else full_image.area & window_box
        if not region.area:
            continue
        region = shapely.transform(region, lambda xy, origin=origin: xy - origin)
        tile = full_image.select(np.sort(index.query(window_box)))
        tile.corners -= origin
        tile.window, tile.size = window, window.size
        tile.area = None if full_image.area is None else region
        tiles.append(crop_objects(tile, region))
    return tiles


def _rasterize_area(area: shapely.Geometry, size: tuple[int, int]) -> np.ndarray:
    """Return an (H, W) mask of the pixels whose centers lie in `area`."""
    # Training must work without rasterio. OpenCV is inexact, so pixels near an edge are retested.
    rings = shapely.get_rings(shapely.get_parts(shapely.get_parts(area)))
    points = [shapely.get_coordinates(ring).astype(np.int32) for ring in rings]
    inside = cv2.fillPoly(np.zeros(size[::-1], np.uint8), points, [1]).astype(bool)
    y, x = np.nonzero(cv2.polylines(np.zeros(size[::-1], np.uint8), points, True, [1], 5))
    shapely.prepare(area)
    inside[y, x] = shapely.contains_xy(area, x + 0.5, y + 0.5)
    return inside


def _save_tile(path: Path, pixels: np.ndarray) -> None:
    with create_atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix != ".npy":
            file.write(cv2.imencode(".png", to_rgb(pixels)[..., ::-1])[1])
        elif pixels.dtype == np.uint8:
            np.save(file, np.ascontiguousarray(pixels))
        else:
            np.save(file, (pixels * HIGH_BIT_DEPTH_SCALE).round().astype(np.uint16, order="C"))


def write_pixels(tiles: Sequence[LabeledTile], pad_to: int = 0) -> None:
    """Save the pixels of tiles of one scene. Unlabeled pixels get the fill color."""
    with open_scene(tiles[0].scene_file, tiles[0].scaling) as scene:
        for tile in tiles:
            pixels = scene.read(tile.window, tile.scene_size).values
            height, width, channels = pixels.shape
            if tile.area is not None and tile.area.area < width * height:
                pixels = pixels.copy()
                pixels[~_rasterize_area(tile.area, tile.size)] = get_fill_color(channels)
            padding = (0, max(pad_to - height, 0)), (0, max(pad_to - width, 0)), (0, 0)
            assert tile.image is not None
            _save_tile(tile.image, np.pad(pixels, padding))


def write_tiles(tiles: Sequence[LabeledTile], pad_to: int = 0) -> None:
    """Save the pixels of tiles of any scenes, in parallel.

    A TIFF can be read window by window, so several threads share its tiles. Any other image goes
    to one thread, so that it is decoded only once.

    Args:
        pad_to: smaller tiles are padded with zeros to this width and height.
    """
    jobs = []
    for path, group in itertools.groupby(tiles, lambda tile: tile.scene_file):
        scene_tiles = list(group)
        step = _TILES_PER_JOB if path.suffix.lower() in (".tif", ".tiff") else len(scene_tiles)
        jobs += [scene_tiles[start : start + step] for start in range(0, len(scene_tiles), step)]
    progress = tqdm(total=len(tiles), desc="tiling", unit="tile", disable=None if tiles else True)
    with progress, ThreadPoolExecutor(get_thread_count()) as pool:
        for job, _ in zip(jobs, pool.map(lambda job: write_pixels(job, pad_to), jobs), strict=True):
            progress.update(len(job))
