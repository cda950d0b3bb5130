"""The cache of training tiles.

Only pixels are cached, under a hash of everything they depend on. Labels are tiled in every run, so
they cannot be stale. A missing tile is written again when it is read.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely

from fred.imagery.images import open_scene
from fred.imagery.memory_scenes import PillowScene
from fred.imagery.resolution import compute_working_size
from fred.labels.tiling import LabeledTile, plan_tiles, write_pixels, write_tiles
from fred.structures.model_info import ModelInfo
from fred.structures.sample import Sample
from fred.utils.errors import InputError

_DEFAULT_GIGABYTES = "20"
_SCENE_DIRECTORY = re.compile(r"[0-9a-f]{24}")


def read_pixels(tile: Sample) -> np.ndarray:
    """Return a tile's (H, W, C) pixels. A cached array is memory-mapped, so it is read lazily."""
    assert tile.image is not None
    if isinstance(tile, LabeledTile) and not tile.image.exists():
        write_pixels([tile])
    if tile.image.suffix == ".npy":
        return np.load(tile.image, mmap_mode="r")
    with open_scene(tile.image) as scene:
        return scene.read().values


def _get_max_bytes() -> float:
    text = os.environ.get("FRED_CACHE_GB", _DEFAULT_GIGABYTES)
    try:
        return float(text) * 1e9
    except ValueError:
        raise InputError(f"FRED_CACHE_GB must be a number of gigabytes, got {text!r}") from None


def _prune_cache(root: Path, in_use: set[Path], free_bytes: float) -> None:
    """Delete other runs' scenes, least recently used first, until they fit in `free_bytes`."""
    unused = []
    for directory in root.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another run may be pruning too.
            if directory in in_use:
                os.utime(directory)
            elif _SCENE_DIRECTORY.fullmatch(directory.name):
                size = sum(entry.stat().st_size for entry in os.scandir(directory))
                unused.append((directory.stat().st_mtime, directory, size))
    for _, directory, size in sorted(unused, reverse=True):
        free_bytes -= size
        if free_bytes < 0:
            shutil.rmtree(directory, ignore_errors=True)


def build_cached_tiles(samples: Sequence[Sample], info: ModelInfo) -> list[Sample]:
    """Split samples into training tiles, at the model's scale and with its bands.

    Tiles are stored as .npy arrays, which need no decoding, until they fill the cache's limit or a
    quarter of the free disk space. After that, 8-bit RGB tiles are stored as PNG, and an image that
    fits in one tile is read from its source file.
    """
    default_root = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "fred")
    root = Path(os.environ.get("FRED_CACHE", default_root)).expanduser() / "tiles"
    root.mkdir(parents=True, exist_ok=True)
    max_bytes = _get_max_bytes()
    max_array_bytes = min(max_bytes, shutil.disk_usage(root).free / 4)
    tiles: list[Sample] = []
    missing, directories, used_bytes = [], set(), 0
    for sample in samples:
        assert sample.image is not None
        with open_scene(sample.image, info.scaling) as scene:
            source = sample.image.resolve(), scene.compute_cache_key()
        size = compute_working_size(sample.size, sample.gsd, sample.aspect, scale=info.scale)
        cache_key = source, size, info.scaling, shapely.to_wkb(sample.area)
        directory = root / hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24]
        directories.add(directory)

        new_tiles = plan_tiles(sample, info.tile_size, info.tile_overlap, info.scale, info.scaling)
        unchanged = size == sample.size and sample.area is None and not info.scaling.bands
        is_one_tile = isinstance(scene, PillowScene) and unchanged and len(new_tiles) == 1
        fits_png = scene.is_8_bit and info.scaling.channels == 3
        pixel_bytes = info.scaling.channels * (1 if scene.is_8_bit else 2)
        tiles += new_tiles
        for tile in new_tiles:
            path = directory / f"{'_'.join(map(str, tile.window))}.npy"
            tile_bytes = tile.size[0] * tile.size[1] * pixel_bytes
            if fits_png and used_bytes + tile_bytes > max_array_bytes and not path.exists():
                if is_one_tile:
                    continue
                path, tile_bytes = path.with_suffix(".png"), tile_bytes // 2
            used_bytes += tile_bytes
            tile.image = path
            # A single-tile image is cached when it is first sampled.
            if not is_one_tile and not path.exists():
                missing.append(tile)
    _prune_cache(root, directories, max_bytes - used_bytes)
    write_tiles(missing)
    return tiles
