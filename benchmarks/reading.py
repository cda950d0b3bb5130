"""Detection in geographic CRSs, coarse scenes, areas of interest and striped GeoTIFFs."""

import argparse
import math
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio.transform import from_origin
from rasterio.warp import Resampling, calculate_default_transform, reproject

from fred.evaluation.average_precision import MIN_EVALUATION_SCORE, score_detections
from fred.imagery.images import open_scene
from fred.inference.detector import Detector
from fred.inference.tiles import plan_tiles
from fred.labels.dataset import read_dataset
from fred.structures.pixel_scaling import PixelScaling
from fred.structures.sample import Sample

UTM, DEGREES = "EPSG:32633", "EPSG:4326"


def _write_geotiff(sample: Sample, path: Path, crs: str = UTM) -> Sample:
    """Write the sample as a GeoTIFF at 60 degrees north, at its ground sample distance."""
    pixels = open_scene(str(sample.image)).read_rgb().transpose(2, 0, 1)
    width, height = sample.size
    utm_transform = transform = from_origin(500_000, 6_650_000, sample.gsd, sample.gsd)
    if crs != UTM:
        bounds = rasterio.transform.array_bounds(height, width, utm_transform)
        transform, width, height = calculate_default_transform(UTM, crs, width, height, *bounds)
    with rasterio.open(path, "w", "GTiff", width, height, 3, crs, transform, "uint8") as file:
        source = dict(src_transform=utm_transform, src_crs=UTM, resampling=Resampling.cubic)
        reproject(pixels, rasterio.band(file, [1, 2, 3]), **source)
    map_corners = np.stack(utm_transform * tuple(sample.corners.transpose(2, 0, 1)), -1)
    with open_scene(path) as scene:
        corners = scene.georeference.to_pixels(map_corners, UTM)
    return replace(sample, image=path, corners=corners, size=(width, height))


def _score_samples(detector: Detector, samples: list[Sample]):
    detections = {
        s.name: detector(s.image, score=MIN_EVALUATION_SCORE, every_class=True) for s in samples
    }
    return score_detections(samples, detections, detector.class_names)


def benchmark_geographic_crs(
    detector: Detector, args: argparse.Namespace, work_directory: Path
) -> None:
    """Score the same scenes in a projected coordinate system and in degrees."""
    samples = read_dataset(args.data / "dota-scenes").samples
    for crs in (UTM, DEGREES):
        scores = _score_samples(
            detector, [_write_geotiff(s, work_directory / f"{s.name}.tif", crs) for s in samples]
        )
        print(crs, {name: round(row["AP50"], 1) for name, row in scores.per_class.items()})


def benchmark_coarse_tiles(
    detector: Detector, args: argparse.Namespace, work_directory: Path
) -> None:
    """Score coarse tiles with and without a georeference. Their labels need `gsd:` lines."""
    samples = read_dataset(args.tiles or args.data / "dota-tiles/val").samples
    coarse_samples = [sample for sample in samples if (sample.gsd or 0) > 0.7]
    georeferenced = [
        _write_geotiff(sample, work_directory / f"{sample.name}.tif") for sample in coarse_samples
    ]
    for name, group in (
        (("images", coarse_samples), ("GeoTIFFs", georeferenced)) if coarse_samples else ()
    ):
        start = time.process_time()
        score = _score_samples(detector, group).means["AP50"]
        print(f"{len(group)} coarse {name}: AP50 {score:.1f}, {time.process_time() - start:.1f} s")


def _write_repeated(path: Path, block: np.ndarray, size: tuple[int, int], **profile) -> None:
    """Fill a compressed GeoTIFF with copies of a (C, H, W) block."""
    georeference = UTM, from_origin(500_000, 6_650_000, 0.25, 0.25)
    rows = np.tile(block, math.ceil(size[0] / block.shape[2]))[..., : size[0]]
    with (
        rasterio.Env(GDAL_CACHEMAX=64 << 20),
        rasterio.open(
            path, "w", "GTiff", *size, len(block), *georeference, block.dtype, **profile
        ) as file,
    ):
        for top in range(0, size[1], block.shape[1]):
            strip = rows[:, : size[1] - top]
            file.write(strip, window=((top, top + strip.shape[1]), (0, size[0])))


def benchmark_aoi(detector: Detector, args: argparse.Namespace, work_directory: Path) -> None:
    """Time detection in 1% of a large raster, and in all of it."""
    tile = min((args.data / "dota-tiles/val/images").iterdir())
    block = open_scene(tile).read_rgb(size=(512, 512)).transpose(2, 0, 1)
    side, path = args.side, work_directory / "large.tif"
    _write_repeated(path, block, (side, side), tiled=True, compress="jpeg", photometric="ycbcr")
    detector(tile)
    for name, aoi in (("1%", shapely.box(*side * np.array([0.4, 0.4, 0.5, 0.5]))), ("all", None)):
        start = time.process_time()
        count = len(detector(path, aoi=aoi))
        print(f"{name} of {side:,} px: {time.process_time() - start:.1f} s, {count} boxes")
    print(f"peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def benchmark_striped_files(
    detector: Detector, args: argparse.Namespace, work_directory: Path
) -> None:
    """Time reading the tiles of files that are stored in strips, at three widths."""
    block = np.random.default_rng(0).integers(200, 2200, (8, 64, 256), np.uint16)
    for width in (args.side // 2, args.side, args.side * 3 // 2):
        _write_repeated(
            work_directory / "striped.tif", block, (width, 1024), compress="deflate", zlevel=1
        )
        with open_scene(
            work_directory / "striped.tif", PixelScaling(value_range=(200, 2200))
        ) as scene:
            tiles, start = plan_tiles(scene.size, [1], 1024, 200, 32), time.process_time()
            for tile in tiles:
                scene.read(tile.window)
        print(f"{width:,} px wide: {(time.process_time() - start) / len(tiles):.3f} s per tile")


if __name__ == "__main__":
    parts = {
        "area": benchmark_aoi,
        "degrees": benchmark_geographic_crs,
        "coarse": benchmark_coarse_tiles,
        "striped": benchmark_striped_files,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds dota-scenes and dota-tiles")
    parser.add_argument("--tiles", type=Path, help="val tiles with `gsd:` lines")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--side", type=int, default=20_000, help="of the large scene")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    model = Detector.load(arguments.weights, "cpu")
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.only:
            parts[name](model, arguments, Path(directory))
