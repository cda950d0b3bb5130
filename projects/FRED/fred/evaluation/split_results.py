"""Merges detections on the tiles of a splitter, such as `fred split`, back into their scenes."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fred.geometry import apply_polygon_nms
from fred.imagery.resolution import compute_working_size
from fred.labels.tiling import MAX_SPLIT_SCALE
from fred.structures.detections import Detections
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .matching import index_classes

logger = logging.getLogger(__name__)

_TILE_NAME = re.compile(r"(?P<scene>.+)__(?P<scale>\d+(\.\d+)?)__(?P<x>\d+)___(?P<y>\d+)")
_MERGE_IOU = 0.1  # as in MMRotate, and in the DOTA devkit's multiprocess script
_MAX_NORMALIZED_COORDINATE = 2  # A box may extend beyond its tile.


def _move_to_scene(detections: Detections, tile: re.Match[str], sample: Sample) -> Detections:
    """Convert a tile's boxes to its scene's pixels."""
    scale = float(tile["scale"])
    if scale > MAX_SPLIT_SCALE:  # MMRotate writes the window's size there, and does not resample.
        factor = np.ones(2)
    elif all(sample.size):
        size = compute_working_size(sample.size, sample.gsd, sample.aspect, scale=scale)
        factor = np.divide(sample.size, size)
    else:
        factor = np.full(2, 1 / scale)
    corners = (detections.corners + (int(tile["x"]), int(tile["y"]))) * factor
    return replace(detections, corners=corners, points=None)


def _merge_parts(parts: Sequence[Detections]) -> Detections:
    """Join the boxes of one scene, whose files may list different classes, and apply NMS."""
    names, class_ids = index_classes([name for part in parts for name in part.class_names])
    relabeled = [
        replace(part, labels=np.array([class_ids[name] for name in part.names], int))
        for part in parts
    ]
    keys = {key for part in parts for key in part.columns}  # Some files may have no headings.
    for part in relabeled:
        part.columns = {key: part.columns.get(key, np.full(len(part), np.nan)) for key in keys}
    boxes = Detections.join(relabeled, names)
    return boxes[apply_polygon_nms(boxes.corners, boxes.scores, boxes.labels, _MERGE_IOU)]


def merge_split_results(
    detections: Mapping[str, Detections], samples: Sequence[Sample]
) -> dict[str, Detections]:
    """Replace the entries named "<scene>__<scale>__<x>___<y>" by one for each of their `samples`.

    A tile that is itself one of `samples` is not merged.
    """
    samples_by_name = {sample.name: sample for sample in samples}
    results, tiles = {}, defaultdict(list)
    for name, boxes in detections.items():
        tile = None if name in samples_by_name else _TILE_NAME.fullmatch(name)
        if tile is None or tile["scene"] not in samples_by_name or not float(tile["scale"]):
            results[name] = boxes
        elif len(boxes) and boxes.corners.max() < _MAX_NORMALIZED_COORDINATE:
            raise InputError(
                f"the boxes of the tile {name!r} are normalized, and its size is unknown; merging "
                "tiles requires a format in pixels, such as dota or csv"
            )
        else:
            tiles[tile["scene"]].append(_move_to_scene(boxes, tile, samples_by_name[tile["scene"]]))
    if both := sorted(results.keys() & tiles.keys()):
        raise InputError(f"there are detections for both {both[0]!r} and its tiles; keep one set")
    if tiles:
        tile_count = sum(map(len, tiles.values()))
        logger.info(f"Merged {tile_count} tile(s) into {len(tiles)} scene(s)")
    return results | {name: _merge_parts(parts) for name, parts in tiles.items()}
