"""Reading the required tiles of a scene, and running a backend on them."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import shapely

from fred.imagery.scene import Scene
from fred.inference.backends.factory import Backend
from fred.structures.detections import Detections

from .tiles import Tile, build_core_shapes, drop_on_nodata, find_truncated_shapes

# The minimum score with which each tile was run, and its boxes, or None if it is entirely nodata.
type TileCache = dict[Tile, tuple[float, Detections | None]]


def _read_ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, prefetching the next one in a background thread."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item


def _run_backend(
    backend: Backend, scene: Scene, tiles: Sequence[Tile], score: float
) -> Generator[tuple[Tile, Detections | None], None, None]:
    """Yield each tile with its detections, or with None if it is entirely nodata."""
    batches = (
        [(tile, scene.read(tile.window, tile.size)) for tile in batch]
        for batch in itertools.batched(tiles, backend.batch_size)
    )
    for batch in _read_ahead(batches) if len(tiles) > backend.batch_size else batches:
        has_data = [pixels.valid is None or pixels.valid.any() for _, pixels in batch]
        inputs = [pixels.values for _, pixels in itertools.compress(batch, has_data)]
        results = iter(backend(inputs, score) if inputs else ())
        for (tile, pixels), was_run in zip(batch, has_data, strict=True):
            yield tile, drop_on_nodata(next(results), pixels.valid) if was_run else None


def _run_or_reuse(
    backend: Backend, scene: Scene, tiles: Sequence[Tile], score: float, cache: TileCache
) -> Iterator[tuple[Tile, Detections | None]]:
    """Yield the results of `_run_backend`, running only the tiles that `cache` lacks."""
    is_cached = [tile in cache and cache[tile][0] <= score for tile in tiles]
    missing = [tile for tile, skip in zip(tiles, is_cached, strict=True) if not skip]
    results = _run_backend(backend, scene, missing, score)
    for tile, skip in zip(tiles, is_cached, strict=True):
        if not skip:
            yield next(results)
        elif (detections := cache[tile][1]) is None:
            yield tile, None
        else:
            yield tile, detections[detections.scores >= score]
    results.close()


def select_tiles(scene: Scene, tiles: Sequence[Tile], area: np.ndarray | None) -> list[Tile]:
    """Return the tiles whose cores touch both the scene's footprint and the (N,) `area`."""
    if scene.footprint is None and area is None:
        return list(tiles)
    cores, indices = shapely.STRtree(build_core_shapes(tiles)), np.arange(len(tiles))
    for region in (scene.footprint, area):
        if region is not None:
            indices = np.intersect1d(indices, cores.query(np.atleast_1d(region), "intersects")[1])
    return [tiles[index] for index in indices.tolist()]


def detect_in_tiles(
    backend: Backend,
    scene: Scene,
    tiles: Sequence[Tile],
    score: float,
    area: np.ndarray | None = None,
    progress: Callable[[int, int], None] | None = None,
    cache: TileCache | None = None,
) -> list[tuple[Tile, Detections]]:
    """Return each tile that was run, with its detections in tile pixels.

    Args:
        area: (N,) Shapely geometries in scene pixels. Only the tiles near them are read, followed
            by any tiles that contain the remainder of a truncated object.
        cache: earlier results for this scene.
    """
    parts: list[tuple[Tile, Detections]] = []
    done: set[Tile] = set()
    region = area
    while True:
        selected = [tile for tile in select_tiles(scene, tiles, region) if tile not in done]
        first, total = len(parts), len(done) + len(selected)
        for tile, detections in _run_or_reuse(backend, scene, selected, score, cache or {}):
            if detections is not None:
                parts.append((tile, detections))
            done.add(tile)
            if progress:
                progress(len(done), total)
        if region is None or len(parts) == first:
            return parts
        # An object that a tile's edge truncates may continue in an unread tile.
        truncated = np.concatenate([find_truncated_shapes(*part) for part in parts[first:]])
        region = truncated[np.unique(shapely.STRtree(truncated).query(region, "intersects")[1])]
