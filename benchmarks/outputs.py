"""CPU time of detection and evaluation, excluding the network, from the CLI and from Python.

The network runs once for each size of tile, and its output is reused for the other tiles. Each job
runs in this process, so the time to start Python is reported separately.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import rasterio
import shapely
from rasterio.transform import from_origin

import fred
from fred.cli.main import main
from fred.inference.backends.sessions import OnnxRuntimeSession
from fred.labels.dataset import read_dataset
from fred.labels.writing import format_dota
from fred.structures.sample import Sample

# The number of images and of video frames, and the side of the raster in images.
SIZES = (4, 2), (100, 12)
CRS, GSD, SIDE = "EPSG:32633", 0.3, 512

network_seconds: list[float] = []  # of each run of the network in the current job


def reuse_network_outputs() -> None:
    run, outputs = OnnxRuntimeSession.run, {}

    def run_once(session: OnnxRuntimeSession, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        key = inputs["canvas"].shape, float(inputs["least"])
        if key not in outputs:
            start = time.process_time()
            outputs[key] = run(session, inputs)
            network_seconds.append(time.process_time() - start)
        return outputs[key]

    OnnxRuntimeSession.run = run_once


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    network_seconds.clear()
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        job()
    return time.process_time() - start - sum(network_seconds)


def write_raster(path: str, pixels: np.ndarray, left: int = 0, top: int = 0) -> None:
    georeference = dict(crs=CRS, transform=from_origin(4e5 + left * GSD, 5e6 - top * GSD, GSD, GSD))
    size = pixels.shape[1::-1]
    with rasterio.open(
        path, "w", "GTiff", *size, 3, dtype="uint8", tiled=True, **georeference
    ) as file:
        file.write(pixels.transpose(2, 0, 1))


def write_inputs(sample: Sample, image_count: int, repeats_per_side: int) -> None:
    """Repeat one image as a dataset, a video, a raster and its source rasters, with zones."""
    pixels = cv2.imread(str(sample.image))[..., ::-1]
    for directory in ("data/images", "data/labelTxt", "rasters"):
        Path(directory).mkdir(parents=True)
    video = cv2.VideoWriter("video.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (SIDE, SIDE))
    for index in range(image_count):
        Path(f"data/images/{index}{sample.image.suffix}").write_bytes(sample.image.read_bytes())
        Path(f"data/labelTxt/{index}.txt").write_text(format_dota(sample))
        video.write(pixels[..., ::-1].copy())
    video.release()
    write_raster("raster.tif", np.tile(pixels, (repeats_per_side, repeats_per_side, 1)))
    for x, y in itertools.product(range(0, repeats_per_side * SIDE, SIDE), repeat=2):
        write_raster(f"rasters/{x}_{y}.tif", pixels, x, y)
    steps = np.arange(0, repeats_per_side * SIDE * GSD, 40)
    discs = [shapely.Point(4e5 + x, 5e6 - y).buffer(18) for x in steps for y in steps]
    features = [dict(type="Feature", geometry=d.__geo_interface__, properties={}) for d in discs]
    crs = dict(type="name", properties=dict(name=CRS))
    layer = dict(type="FeatureCollection", crs=crs, features=features)
    Path("zones.geojson").write_text(json.dumps(layer))


def build_jobs() -> dict[str, Callable[[], object]]:
    commands = [
        "detect data/images --format csv",
        "detect data/images --format png",
        "detect rasters --format gpkg",
        "detect raster.tif --format gpkg",
        "detect raster.tif --format png",
        "detect raster.tif --zones zones.geojson",
        "detect raster.tif --aoi zones.geojson",
        "detect rasters --merge",
        "detect video.mp4",
        "evaluate data",
    ]
    detector = fred.Detector.load(runtime="onnxruntime")

    def make_command_job(line: str) -> Callable[[], object]:
        args = *line.split(), "--runtime=onnxruntime"
        return lambda: main([*args, "--output", tempfile.mkdtemp(dir=".")])

    return {f"fred {line}": make_command_job(line) for line in commands} | {
        "Detector, images": lambda: [detector(path) for path in Path("data/images").iterdir()],
        "Detector, raster": lambda: detector("raster.tif"),
        "Detector, raster, aoi": lambda: detector("raster.tif", aoi="zones.geojson"),
        "Detector, merged rasters": lambda: detector(sorted(Path("rasters").iterdir())),
        "fred.evaluate, no report": lambda: fred.evaluate("data", runtime="onnxruntime"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a dataset of {SIDE} px images")
    parser.add_argument("--only", default="", help="run the jobs whose names contain this")
    args = parser.parse_args()
    samples = sorted(read_dataset(args.data.resolve()).samples, key=lambda s: len(s.classes))
    sample = samples[len(samples) * 9 // 10]
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that no worker process is started
    subprocess.run([sys.executable, "-c", "import fred.cli.detect, onnxruntime"], check=True)
    print(f"Startup takes {sum(os.times()[2:4]):.2f} s of CPU.")
    reuse_network_outputs()
    for image_count, repeats_per_side in SIZES:
        side = repeats_per_side * SIDE
        print(f"\n| {image_count} images or frames, a raster of {side} px | s |\n|---|---|")
        with tempfile.TemporaryDirectory() as work_directory, contextlib.chdir(work_directory):
            write_inputs(sample, image_count, repeats_per_side)
            for name, job in build_jobs().items():
                if args.only in name:
                    print(f"| {name} | {measure_cpu_seconds(job):.2f} |", flush=True)
