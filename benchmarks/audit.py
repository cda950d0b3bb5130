"""Measure `fred audit`, with the true labels in place of a reviewer.

python benchmarks/audit.py DATA intervals [--seeds 200]
python benchmarks/audit.py DATA harbor [train.max_iter=150]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from counting import to_map_coordinates, write_layer, write_raster

import fred
from fred.evaluation.count_estimation import (
    MIN_REVIEWED_WINDOWS,
    ReviewedSample,
    WindowSample,
    estimate_count,
)
from fred.inference.merge import suppress_cross_class_duplicates
from fred.labels.dataset import read_dataset
from fred.outputs.dota import read_task1
from fred.outputs.footprint import Footprint
from fred.outputs.records import load_record
from fred.pipelines.audit.estimation import estimate_counts
from fred.pipelines.audit.grid import WindowGrid, choose_window_size, compute_window_weights
from fred.pipelines.audit.sampling import sample_windows
from fred.structures.detections import DEFAULT_SCORE, Detections
from fred.structures.sample import Sample

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from simulate_review import draw_clicks, match_boxes, review_geopackage  # noqa: E402

_FRACTION = 0.2  # of the scene that is reviewed, or labeled at first
_BALANCED_SCORE = 0.4  # At this threshold, `dota-eval` has as many detections as labels.
_INTERVAL_HEADER = """\
| Scenes | Cases | Coverage | Cases over 92% | Raw error | Audited error | Width |
|---|---|---|---|---|---|---|"""


class Scene(NamedTuple):
    """The counts of K classes in N windows."""

    name: str
    class_names: list[str]
    weights: np.ndarray  # (N,)
    detected: np.ndarray  # (K, N)
    corrected: np.ndarray  # (K, N)
    gt_counts: np.ndarray  # (K,)
    quadrants: np.ndarray  # (N,)


def tabulate_scene(sample: Sample, detections: Detections, size: Sequence[int]) -> Scene:
    region = shapely.box(0, 0, *size)
    footprint = Footprint(sample.name, tuple(size), None, None, region, region)
    detections = detections[shapely.contains_xy(region, detections.corners.mean(1))]
    grid = WindowGrid(footprint, choose_window_size([footprint], [detections]), 0)
    boxes, gt_boxes = (
        shapely.convex_hull(shapely.polygons(detections.corners)),
        sample.get_polygons(),
    )
    is_correct, is_missed = match_boxes(boxes, detections.names, gt_boxes, sample.classes)
    clicks = shapely.get_coordinates(draw_clicks(gt_boxes[is_missed], np.random.default_rng(0)))
    class_names = sorted({*sample.classes, *detections.names})

    def count_objects(centers: np.ndarray, names: np.ndarray) -> np.ndarray:
        indices = grid.locate_points(centers.clip(0, size))
        counts = [
            np.bincount(indices[names == n], minlength=len(grid.indices)) for n in class_names
        ]
        return np.array(counts, float)

    centers, names = detections.corners.mean(1), detections.names
    corrected = count_objects(centers[is_correct], names[is_correct])
    rows, columns = np.indices(grid.shape)
    return Scene(
        sample.name,
        class_names,
        compute_window_weights([grid], [detections]),
        count_objects(centers, names),
        corrected + count_objects(clicks, sample.classes[is_missed]),
        np.array([np.count_nonzero(sample.classes == name) for name in class_names]),
        (2 * rows // grid.shape[0] * 2 + 2 * columns // grid.shape[1]).ravel(),
    )


def review_all(errors: np.ndarray) -> np.ndarray:
    return np.ones(len(errors), bool)


def review_first_half(errors: np.ndarray) -> np.ndarray:
    return np.arange(len(errors)) < len(errors) / 2


def skip_hardest_tenth(errors: np.ndarray) -> np.ndarray:
    return errors <= np.quantile(errors, 0.9)


def simulate_audits(
    scenes: Sequence[Scene],
    seed_count: int,
    review: Callable[[np.ndarray], np.ndarray] = review_all,
    by_quadrant: bool = False,
) -> np.ndarray:
    """Return (R, 6) rows of a case index, true count, detected count, estimate and bounds."""
    rows = []
    for scene_index, scene in enumerate(scenes):
        count = max(round(_FRACTION * len(scene.weights)), MIN_REVIEWED_WINDOWS)
        errors = np.abs(scene.corrected - scene.detected).sum(0)
        zones = [scene.quadrants == n for n in range(4)] if by_quadrant else [slice(None)]
        for seed in range(seed_count):
            sample = WindowSample.draw(
                scene.weights, count, np.random.default_rng([seed, scene_index])
            )
            reviewed = ReviewedSample.from_marks(sample, review(errors[sample.indices]))
            for label, gt_count in enumerate(scene.gt_counts):
                for zone in zones:
                    detected, corrected = scene.detected[label, zone], scene.corrected[label, zone]
                    true_count = corrected.sum() if by_quadrant else gt_count
                    if not (true_count or detected.any()):
                        continue
                    if result := estimate_count(detected, corrected, reviewed.select(zone)):
                        rows.append(
                            (scene_index * 100 + label, true_count, detected.sum(), *result)
                        )
    return np.array(rows)


def print_row(title: str, results: np.ndarray) -> None:
    cases, true, detected, estimate, low, high = results.T
    is_covered, indices = (low <= true) & (true <= high), np.unique_inverse(cases)[1]
    coverages = np.bincount(indices, is_covered) / np.bincount(indices)
    errors = np.abs(detected - true), np.abs(estimate - true), high - low
    cells = [is_covered.mean(), (coverages >= 0.92).mean(), *(v.sum() / true.sum() for v in errors)]
    print(
        f"| {title} | {len(coverages)} | " + " | ".join(f"{v:.1%}" for v in cells) + " |",
        flush=True,
    )


def read_public_detections(data: Path, min_score: float) -> list[Scene]:
    """Read `dota-eval`. It has no images, so a scene extends to its last label or detection."""
    scenes, all_detections = [], read_task1(data / "dota-eval" / "detections")
    for sample in read_dataset(data / "dota-eval", labels_only=True).samples:
        detections = all_detections[sample.name]
        size = np.ceil(np.concatenate([sample.corners, detections.corners]).max((0, 1)))
        detections = suppress_cross_class_duplicates(detections[detections.scores >= min_score])
        scenes.append(tabulate_scene(sample, detections, size.astype(int).tolist()))
    return scenes


def benchmark_intervals(data: Path, seed_count: int) -> None:
    """Review a fifth of each scene. A case is a class with labels or detections in a scene."""
    print(_INTERVAL_HEADER)

    detector, samples = fred.Detector.load(), read_dataset(data / "dota-scenes").samples
    scenes = [tabulate_scene(sample, detector(sample.image), sample.size) for sample in samples]
    print_row("dota-scenes, bundled model", results := simulate_audits(scenes, seed_count))
    for index, scene in enumerate(scenes):
        print_row(scene.name, results[results[:, 0] // 100 == index])

    scenes = read_public_detections(data, _BALANCED_SCORE)
    print_row(f"dota-eval, score {_BALANCED_SCORE}", results := simulate_audits(scenes, seed_count))
    for group, title in enumerate(["1 to 9 objects", "10 to 99 objects", "100 or more objects"], 1):
        print_row(title, results[np.digitize(results[:, 1], [1, 10, 100]) == group])
    seed_count //= 10
    print_row("by quadrant", simulate_audits(scenes, seed_count, by_quadrant=True))
    print_row("first half reviewed", simulate_audits(scenes, seed_count, review_first_half))
    print_row("hardest tenth skipped", simulate_audits(scenes, seed_count, skip_hardest_tenth))
    small_count = sum(_FRACTION * len(scene.weights) < MIN_REVIEWED_WINDOWS for scene in scenes)
    scenes = read_public_detections(data, DEFAULT_SCORE)
    print_row(f"dota-eval, score {DEFAULT_SCORE}", simulate_audits(scenes, seed_count))
    print(f"In {small_count} of {len(scenes)} scenes, the minimum sample is over a fifth.")


def run_fred(*args: object) -> None:
    subprocess.run([sys.executable, "-m", "fred", *map(str, args)], check=True, stdout=sys.stderr)


def format_count(count: int, gt_count: int) -> str:
    return f"{count} of {gt_count} ({count / gt_count - 1:+.1%})"


def benchmark_harbor(
    data: Path, directory: Path, overrides: Sequence[str], seed_count: int
) -> None:
    """Click the ships in the central fifth of P0706, train, audit, and train again."""
    samples = read_dataset(data / "dota-scenes", classes=["ship"]).samples
    [sample] = [sample for sample in samples if sample.name == "P0706"]
    labels, ground_truth = directory / "labels", directory / "ground_truth.geojson"
    write_raster(labels / "scene.tif", sample)
    boxes = sample.get_polygons()
    area = shapely.affinity.scale(sample.get_image_box(), _FRACTION**0.5, _FRACTION**0.5)
    clicks = draw_clicks(boxes[shapely.intersects(area, boxes)], np.random.default_rng(0))
    write_layer(
        labels / "scene.geojson", to_map_coordinates(clicks, sample), ["ship"] * len(clicks)
    )
    write_layer(labels / "area.geojson", [to_map_coordinates(area, sample)], [""])
    write_layer(ground_truth, to_map_coordinates(boxes, sample), sample.classes)

    print("| Model | Count | Outside all labels | False positives | Missed | Audit's estimate |")
    print("|---" * 6 + "|")
    datasets, rows = [labels], []
    for number in 1, 2:
        run, counts = directory / f"run{number}", directory / f"counts{number}"
        if not (run / "model.safetensors").exists():
            options = ["--weights", directory / "run1"] if number == 2 else []
            run_fred("train", *datasets, *overrides, "--output", run, *options)
        run_fred("detect", labels / "scene.tif", "--weights", run, "--output", counts, "--resume")
        if not (audit := directory / f"audit{number}").exists():
            review_geopackage(sample_windows(counts, audit) / "windows.gpkg", ground_truth)
        rows.append(
            (load_record(counts, "scene").detections, estimate_counts(audit).totals["ship"])
        )
        datasets.append(audit)

    labeled_area = area | read_dataset(datasets[1]).samples[0].area
    gt_count = np.count_nonzero(~shapely.contains_xy(labeled_area, sample.corners.mean(1)))
    for title, (detections, total) in zip(("first", "retrained"), rows, strict=True):
        count = np.count_nonzero(~shapely.contains_xy(labeled_area, detections.corners.mean(1)))
        polygons = shapely.polygons(detections.corners)
        is_correct, is_missed = match_boxes(polygons, detections.names, boxes, sample.classes)
        print(
            f"| {title} | {format_count(len(detections), len(boxes))} "
            f"| {format_count(count, gt_count)} | {(~is_correct).sum()} "
            f"| {is_missed.sum()} | {total['estimate']} ({total['low']} to {total['high']}) |"
        )
    print(f"\n{_INTERVAL_HEADER}")
    scene = tabulate_scene(sample, rows[0][0], sample.size)
    print_row("P0706, first model", simulate_audits([scene], seed_count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds dota-scenes and dota-eval")
    parser.add_argument("part", choices=["intervals", "harbor"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for `fred train`")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep or resume the runs there")
    args = parser.parse_intermixed_args()
    if args.part == "intervals":
        benchmark_intervals(args.data, args.seeds)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark_harbor(args.data, args.keep or Path(scratch), args.overrides, args.seeds)
