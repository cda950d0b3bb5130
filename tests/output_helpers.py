import csv
import functools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import shapely
from helpers import FIXTURE_MODEL, make_image, run_fred, write_raster
from PIL import Image
from rasterio.transform import Affine, from_origin
from rasterio.warp import transform

from fred.inference.detector import Detector

UTM = dict(crs="EPSG:32633", transform=from_origin(4e5, 5e6, 0.3, 0.3))
SIZE = 224, 160
_load_cached_detector = functools.cache(Detector.load)


def run_detect(*args, weights=FIXTURE_MODEL):
    return run_fred("detect", "--weights", weights, "--output", "out", "--precision", "fp32", *args)


def detect_with_fixture(*args, weights=FIXTURE_MODEL):
    """Assert that `fred detect` succeeds, and return its log. `FIXTURE_MODEL` is loaded once."""
    load = _load_cached_detector if weights == FIXTURE_MODEL else Detector.load
    with mock.patch.object(Detector, "load", load):
        result = run_detect(*args, weights=weights)
    assert result.status == 0, result.err
    return result.err


def save_image(name, size=SIZE, seed=5):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_image(size, seed)).save(name)
    return name


def save_geotiff(name, size=SIZE, seed=5, **grid):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write_raster(name, make_image(size, seed), **(UTM | grid))


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_files(directory="out"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def reproject(points, source, target):
    return np.stack(transform(source, target, *points.reshape(-1, 2).T), 1).reshape(points.shape)


def write_zones(path, shapes, rows):
    """Write GeoJSON of `shapes` in WGS 84, with the properties in `rows`."""
    features = [
        dict(type="Feature", geometry=shape.__geo_interface__, properties=row)
        for shape, row in zip(shapes, rows, strict=True)
    ]
    Path(path).write_text(json.dumps(dict(type="FeatureCollection", features=features)))
    return path


def convert_pixels(shapes, target="EPSG:4326", grid=UTM):
    """Convert shapes in the pixels of `grid` to the CRS `target`."""

    def convert(pixels):
        return reproject(np.stack(grid["transform"] * pixels.T, 1), grid["crs"], target)

    return shapely.transform(shapes, convert)


def save_polygons(path, shapes, names, grid=UTM):
    """Write a layer in WGS 84, from `shapes` in the pixels of `grid`."""
    return write_zones(path, convert_pixels(shapes, grid=grid), [dict(name=n) for n in names])


def save_crop(name, pixels, left, right, grid=UTM, **profile):
    """Save the columns from `left` to `right` of `pixels`, which lie on `grid`."""
    transform = grid["transform"] * Affine.translation(left, 0)
    return write_raster(
        name, pixels[:, left:right], crs=grid["crs"], transform=transform, **profile
    )
