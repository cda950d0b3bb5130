#!/usr/bin/env python
"""Generate the data of the manual's walk-throughs, in the directory `examples`."""

import argparse
import json
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
from rasterio.transform import from_origin

from fred.cli.messages import exit_on_user_error
from fred.data.synthetic import make_scene, write_scenes
from fred.geometry import boxes_to_corners

_CRS, _WEST, _NORTH, _GSD = "EPSG:32633", 500_000, 5_000_000, 0.25
_SIZE = 1536, 768
_LABELED_WIDTH = 512  # pixels from the west edge
_DISTRACTOR_ATTEMPTS = 120


def write_layer(path: Path, shapes: np.ndarray, field: str, values: list[str]) -> None:
    """Write Shapely shapes in the raster's pixel coordinates as GeoJSON in its CRS."""
    map_shapes = shapely.transform(shapes, lambda xy: xy * (_GSD, -_GSD) + (_WEST, _NORTH))
    features = [
        dict(type="Feature", geometry=shape.__geo_interface__, properties={field: value})
        for shape, value in zip(map_shapes, values, strict=True)
    ]
    crs = dict(type="name", properties=dict(name=_CRS))
    path.write_text(json.dumps(dict(type="FeatureCollection", crs=crs, features=features)))


def draw_distractors(pixels: np.ndarray, objects: np.ndarray, rng: np.random.Generator) -> None:
    """Draw rectangles that resemble vehicles, between the (N,) `objects` of the eastern third."""
    low, high = (_SIZE[0] - _LABELED_WIDTH, 0, 20, 9, 0), (*_SIZE, 26, 12, 180)
    corners = boxes_to_corners(rng.uniform(low, high, (_DISTRACTOR_ATTEMPTS, 5)))
    is_free = ~shapely.dwithin(shapely.union_all(objects), shapely.polygons(corners), 4)
    for box in corners[is_free].round().astype(np.int32):
        cv2.fillPoly(pixels, [box], (225, 220, 205), cv2.LINE_AA)
        cv2.line(pixels, box[0], box[2], (70, 70, 70), 2, cv2.LINE_AA)


def write_survey(directory: Path) -> Counter[str]:
    """Write a raster whose western third has point labels, two zones and all true boxes.

    Returns:
        The true count of each class.
    """
    rng = np.random.default_rng(4)
    pixels, labels = make_scene(rng, _SIZE)
    draw_distractors(pixels, shapes := shapely.polygons(labels.corners), rng)
    georeference = dict(crs=_CRS, transform=from_origin(_WEST, _NORTH, _GSD, _GSD))
    path = directory / "ortho.tif"
    with rasterio.open(path, "w", "GTiff", *_SIZE, 3, dtype="uint8", **georeference) as file:
        file.write(pixels.transpose(2, 0, 1))
    width, height = _SIZE
    west, east = shapely.box([0, _LABELED_WIDTH], 0, [_LABELED_WIDTH, width], height)
    is_labeled = shapely.intersects(west, shapes)
    clicks = shapely.centroid(shapes[is_labeled])
    write_layer(path.with_suffix(".geojson"), clicks, "class", list(labels.classes[is_labeled]))
    write_layer(directory / "area.geojson", np.array([west]), "name", ["labeled"])
    zones = np.array([west, east])
    write_layer(directory.parent / "zones.geojson", zones, "name", ["West", "East"])
    write_layer(directory.parent / "truth.geojson", shapes, "class", list(labels.classes))
    return Counter(labels.classes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["labelled", "survey"])
    directory = Path("examples", parser.parse_args().name)
    with exit_on_user_error():
        directory.mkdir(parents=True)
        if directory.name == "labelled":
            write_scenes(directory / "train", 20, (384, 384), seed=1)
            write_scenes(directory / "val", 4, (384, 384), seed=2)
            print(f"Wrote {directory}.")
        else:
            counts = ", ".join(f"{n} {name}" for name, n in sorted(write_survey(directory).items()))
            print(f"Wrote {directory}. Its raster holds {counts}.")
