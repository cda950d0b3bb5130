"""Measure count errors with thresholds tuned on other scenes, and from a partly labeled raster.

python benchmarks/counting.py DATA thresholds [--weights FILE]
python benchmarks/counting.py DATA rasters [train.max_iter=200]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
import shapely
from PIL import Image
from rasterio.transform import from_origin

import fred
from fred.evaluation.average_precision import score_detections
from fred.evaluation.runner import detect_in_samples
from fred.evaluation.thresholds import choose_thresholds
from fred.inference.detector import get_score_thresholds
from fred.labels.dataset import read_dataset
from fred.labels.holdout import get_scene_name
from fred.structures.detections import DEFAULT_SCORE
from fred.structures.sample import Sample

_SPLIT_COUNT = 10
_CRS, _WEST, _NORTH = "EPSG:32633", 500_000, 5_000_000


def benchmark_thresholds(data: Path, weights: Path | None) -> None:
    """Tune thresholds on half of the val scenes of `dota-tiles`, and count the other half."""
    detector, dataset = fred.Detector.load(weights), read_dataset(data / "dota-tiles", split="val")
    detections = detect_in_samples(detector, dataset.samples)[1]
    scenes = sorted({get_scene_name(sample) for sample in dataset.samples})

    def compute_metrics(samples: Sequence[Sample], thresholds: dict[str, float]) -> list[float]:
        min_scores = get_score_thresholds(replace(detector.info, thresholds=thresholds))
        kept = {
            name: boxes[boxes.scores >= min_scores[boxes.labels]]
            for name, boxes in detections.items()
        }
        rows = score_detections(samples, kept, dataset.class_names).per_class.values()
        errors = [abs(row["count_error"]) for row in rows]
        objects, f1 = ([row[key] for row in rows] for key in ("objects", "F1"))
        return [np.mean(errors), np.average(errors, weights=objects), np.mean(f1)]

    results = []
    for seed in range(_SPLIT_COUNT):
        first_scenes = set(np.random.default_rng(seed).permutation(scenes)[: len(scenes) // 2])
        halves = [
            [s for s in dataset.samples if (get_scene_name(s) in first_scenes) == k]
            for k in (True, False)
        ]
        for tuning, testing in (halves, halves[::-1]):
            thresholds = choose_thresholds(tuning, detections, detector.class_names)
            results.append([compute_metrics(testing, {}), compute_metrics(testing, thresholds)])
    print("| Threshold | Mean count error (%) | Weighted by objects | Mean F1 |\n|---|---|---|---|")
    for name, row in zip((DEFAULT_SCORE, "tuned"), np.mean(results, 0), strict=True):
        print(f"| {name} | " + " | ".join(f"{value:.1f}" for value in row) + " |")


def write_layer(path: Path, shapes: Sequence[shapely.Geometry], names: Sequence[str]) -> None:
    features = [
        dict(type="Feature", geometry=shape.__geo_interface__, properties={"class": name})
        for shape, name in zip(shapes, names, strict=True)
    ]
    crs = dict(type="name", properties=dict(name=_CRS))
    path.write_text(json.dumps(dict(type="FeatureCollection", crs=crs, features=features)))


def write_raster(path: Path, sample: Sample) -> None:
    """Write a scene as a GeoTIFF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.asarray(Image.open(sample.image).convert("RGB")).transpose(2, 0, 1)
    georeference = dict(crs=_CRS, transform=from_origin(_WEST, _NORTH, sample.gsd, sample.gsd))
    with rasterio.open(path, "w", "GTiff", *sample.size, 3, dtype="uint8", **georeference) as file:
        file.write(pixels)


def to_map_coordinates(shapes: np.ndarray, sample: Sample) -> np.ndarray:
    return shapely.transform(shapes, lambda xy: xy * (1, -1) * sample.gsd + (_WEST, _NORTH))


def _write_partly_labeled(directory: Path, sample: Sample, strip: shapely.Geometry) -> None:
    """Write a scene as a GeoTIFF, with layers of `strip` and of the labels that intersect it."""
    write_raster(directory / "scene.tif", sample)
    labels = sample.select(shapely.intersects(strip, shapely.polygons(sample.corners)))
    shapes = to_map_coordinates(shapely.polygons(labels.corners), sample)
    write_layer(directory / "scene.geojson", shapes, labels.classes)
    write_layer(directory / "area.geojson", [to_map_coordinates(strip, sample)], [""])


def benchmark_rasters(data: Path, work_directory: Path, overrides: Sequence[str]) -> None:
    """Train on the strip of each scene that has a third of its objects, and count in the rest."""
    print("| Scene | Labeled | Held out | AP50 (95%) | Class | GT | Score | Count | At 0.3 |")
    print("|---" * 9 + "|")
    for sample in read_dataset(data / "dota-scenes").samples:
        directory, name = work_directory / sample.name, Counter(sample.classes).most_common(1)[0][0]
        centers, axis = sample.corners.mean(1), np.argmax(sample.size)
        strip_size = list(sample.size)
        strip_size[axis] = edge = np.quantile(centers[:, axis], 1 / 3)
        _write_partly_labeled(directory / "data", sample, shapely.box(0, 0, *strip_size))
        command = ["train", directory / "data", "--output", directory / "run", *overrides]
        subprocess.run([sys.executable, "-m", "fred", *command], check=True, stdout=sys.stderr)

        detector, is_unlabeled = fred.Detector.load(directory / "run"), centers[:, axis] > edge
        gt_count = np.count_nonzero(is_unlabeled & (sample.classes == name))
        cells = [sample.name, np.count_nonzero(~is_unlabeled), 0, "none"]
        if (path := directory / "run" / "scores.json").exists():
            scores = json.loads(path.read_text())
            low, high = scores["AP50_interval"]
            cells[2:] = scores["objects"], f"{scores['AP50']:.0f} ({low:.0f} to {high:.0f})"
        cells += [name, gt_count, detector.info.thresholds.get(name, DEFAULT_SCORE)]
        for score in (None, DEFAULT_SCORE):
            detections = detector(directory / "data" / "scene.tif", score=score)
            count = np.count_nonzero(
                (detections.corners.mean(1)[:, axis] > edge) & (detections.names == name)
            )
            cells.append(f"{count} ({count / gt_count - 1:+.1%})")
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds dota-tiles and dota-scenes")
    parser.add_argument("part", choices=["thresholds", "rasters"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for `fred train`")
    parser.add_argument("--weights", type=Path, help="for `thresholds` (default: bundled)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new directory for the runs")
    args = parser.parse_intermixed_args()
    if args.part == "thresholds":
        benchmark_thresholds(args.data, args.weights)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark_rasters(args.data, args.keep or Path(scratch), args.overrides)
