"""Wall time and peak memory of the commands, on small and large inputs."""

import math
import statistics
import time
from pathlib import Path

import numpy as np
import rasterio
from baseline import export_yolo, load_yolo
from PIL import Image
from rasterio.transform import from_origin
from timing import Setup, measure_command, measure_python, measure_seconds, print_row

from fred import Detections
from fred.evaluation.average_precision import score_detections
from fred.geometry import boxes_to_corners
from fred.imagery.images import open_scene
from fred.inference.merge import merge_tiles
from fred.inference.tiles import plan_tiles
from fred.labels.dataset import read_dataset
from fred.outputs.dota import read_task1


def _format_median_time(*args: object) -> str:
    return f"{statistics.median(measure_command(*args)[0] for _ in range(3)):.2f} s"


def benchmark_commands(setup: Setup) -> None:
    print_row("`fred --help`", _format_median_time("--help"))
    small_image = setup.work_directory / "small.jpg"
    Image.open(next((setup.work_directory / "tiles/images").iterdir())).crop((0, 0, 200, 200)).save(
        small_image
    )
    print_row(
        "`fred detect` on one 200 px image",
        _format_median_time("detect", small_image, "--output", setup.work_directory / "detections"),
    )

    directory = setup.data / "dota-eval"
    labels, detections = (
        read_dataset(directory, labels_only=True),
        read_task1(directory / "detections"),
    )
    scoring_seconds = measure_seconds(
        lambda: score_detections(labels.samples, detections, labels.class_names), 3, 0
    )
    command_time = _format_median_time(
        "evaluate", directory, "--detections", directory / "detections"
    )
    print_row(
        "`fred evaluate --detections`, ten thresholds",
        f"{scoring_seconds:.2f} s of scoring, {command_time} in total",
    )

    tenfold = setup.work_directory / "tenfold"
    for path in (setup.data / "dota-tiles").glob("*/*/*"):
        destination = tenfold / path.parent.relative_to(setup.data / "dota-tiles")
        destination.mkdir(parents=True, exist_ok=True)
        for copy in range(10):
            (destination / f"{copy}{path.name}").symlink_to(path)
    for name, data in (("dota-tiles", setup.data / "dota-tiles"), ("ten times that", tenfold)):
        seconds, _ = measure_command("check", data, "--output", setup.work_directory / "check")
        print_row(f"`fred check` on {name}", f"{seconds:.1f} s")


def benchmark_large_scenes(setup: Setup) -> None:
    """Time detection in tiled GeoTIFFs that repeat real tiles, and the merging of their boxes."""
    paths = sorted((setup.data / "dota-tiles/val/images").iterdir())
    baseline = load_yolo("n", setup.work_directory, setup.baseline)
    graph = baseline and export_yolo(baseline, setup.work_directory)
    for side in (6325, 20000):
        path = setup.work_directory / f"{side}.tif"
        profile = dict(
            dtype="uint8",
            tiled=True,
            blockxsize=512,
            blockysize=512,
            compress="jpeg",
            photometric="ycbcr",
        )
        georeference = dict(crs="EPSG:32633", transform=from_origin(4e5, 5e6, 0.25, 0.25))
        with rasterio.open(path, "w", "GTiff", side, side, 3, **profile, **georeference) as file:
            for index, (_, window) in enumerate(file.block_windows()):
                pixels = open_scene(paths[index % len(paths)]).read(size=(512, 512)).values
                file.write(
                    pixels[: window.height, : window.width].transpose(2, 0, 1), window=window
                )
        elapsed, gigabytes = measure_command(
            "detect", path, "--output", setup.work_directory / "detections"
        )
        print_row(
            f"`fred detect` on {side:,} x {side:,} px", f"{elapsed:.1f} s, {gigabytes:.2f} GB"
        )
        if graph:
            script = Path(__file__).with_name("baseline_graph.py")
            elapsed, gigabytes = measure_python(script, graph, path, path.with_suffix(".txt"))
            print_row("YOLO26n-OBB on the same", f"{elapsed:.1f} s, {gigabytes:.2f} GB")

    rng = np.random.default_rng(0)
    tiles, parts = plan_tiles((20000, 20000), [1], 1024, 200, 32), []
    boxes_per_tile = math.ceil(200_000 / len(tiles))
    for tile in tiles:
        boxes = rng.uniform((0, 0, 10, 5, 0), (*tile.window.size, 70, 25, 180), (boxes_per_tile, 5))
        scores, labels = rng.random(boxes_per_tile), np.zeros(boxes_per_tile, int)
        parts.append((tile, Detections(boxes_to_corners(boxes), scores, labels, ["a"])))
    start = time.perf_counter()
    merge_tiles(parts, ["a"], 0.3)
    print_row(
        f"Merging {boxes_per_tile * len(tiles):,} boxes of one class",
        f"{time.perf_counter() - start:.2f} s",
    )
