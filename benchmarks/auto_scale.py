"""Measure the automatic scale: on enlarged scenes, and its cost on images that need none.

python benchmarks/auto_scale.py DATA enlarged|tiles [--weights FILE]
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from flights import read_pixels

import fred
from fred.evaluation.average_precision import MIN_EVALUATION_SCORE, score_detections
from fred.evaluation.runner import detect_in_samples
from fred.geometry import compute_long_axes, compute_polygon_iou
from fred.inference.scale_selection import choose_file_scales, choose_scene_scale
from fred.labels.dataset import read_dataset
from fred.structures.detections import Detections

_VEHICLES = ["small-vehicle", "large-vehicle"]
_CAR_LENGTHS = 60, 95, 130  # pixels; the median after enlarging
_MAX_GSD = 0.2  # meters; a coarser scene is a blur when enlarged, unlike a drone frame


def count_matches(
    detections: Detections, corners: np.ndarray, is_difficult: np.ndarray
) -> Counter[str]:
    """Match boxes to (N, 4, 2) vehicles at IoU 0.5, greedily by score, ignoring difficult ones."""
    boxes = detections[np.isin(detections.names, _VEHICLES)]
    counts = Counter(objects=int((~is_difficult).sum()), others=len(detections) - len(boxes))
    is_free = np.ones(len(corners), bool)
    for box in boxes.corners[np.argsort(-boxes.scores)].astype(float):
        ious = compute_polygon_iou(box[None], corners) * is_free
        if ious.max() < 0.5:
            counts["false"] += 1
        else:
            is_free[ious.argmax()] = False
            counts["true"] += int(not is_difficult[ious.argmax()])
    return counts


def benchmark_enlarged(data: Path, detector: fred.Detector) -> None:
    """Enlarge each sharp scene with cars. Both vehicle classes count as one."""
    totals: dict[tuple[int, str], Counter[str]] = {}
    for sample in read_dataset(data / "dota-scenes").samples:
        lengths = compute_long_axes(sample.corners[sample.classes == "small-vehicle"])[1]
        if not len(lengths) or (sample.gsd or 1) > _MAX_GSD:
            continue
        is_vehicle = np.isin(sample.classes, _VEHICLES)
        for length in _CAR_LENGTHS:
            zoom = length / np.median(lengths)
            pixels = cv2.resize(read_pixels(sample), None, None, zoom, zoom, cv2.INTER_CUBIC)
            methods = {"scale 1": dict(scales=[1]), "probe": {}, "gsd": dict(gsd=sample.gsd / zoom)}
            for method, options in methods.items():
                start = time.process_time()
                detections = detector(pixels, **options)
                total = totals.setdefault((length, method), Counter())
                total["seconds"] += time.process_time() - start
                corners, difficulty = (
                    zoom * sample.corners[is_vehicle],
                    sample.difficulty[is_vehicle],
                )
                total.update(count_matches(detections, corners, difficulty > 0))
    print("| Cars (px) | Scale from | Vehicles | Recall | Precision | Other classes | CPU s |")
    for (length, method), total in totals.items():
        recall = total["true"] / total["objects"]
        precision = total["true"] / max(total["true"] + total["false"], 1)
        print(
            f"| {length} | {method} | {total['objects']} | {recall:.0%} | {precision:.0%} "
            f"| {total['others']} | {total['seconds']:.1f} |"
        )


def benchmark_tiles(data: Path, detector: fred.Detector) -> None:
    """Score the val tiles at scale 1, probed as one directory, and probed one by one."""
    dataset = read_dataset(data / "dota-tiles", split="val")
    samples, options = dataset.samples, dict(score=MIN_EVALUATION_SCORE)
    start = time.process_time()
    baseline = detect_in_samples(detector, samples, scales=[1])[1]
    baseline_seconds = time.process_time() - start

    def print_scores(name: str, scales: list[float], seconds: float) -> None:
        rescaled = {
            sample.name: detector(sample.image, scales=[scale], **options)
            for sample, scale in zip(samples, scales, strict=True)
            if scale != 1
        }
        means = score_detections(samples, baseline | rescaled, dataset.class_names, "area").means
        print(
            f"| {name} | {len(rescaled)} | {means['AP50']:.2f} | {seconds / baseline_seconds:.1%} |"
        )

    print(f"| Probe | Rescaled tiles of {len(samples)} | AP50 | Probe's time / detection's |")
    print_scores("none", [1] * len(samples), 0)
    start = time.process_time()
    choices = choose_file_scales(detector, [sample.image for sample in samples], options)
    seconds = time.process_time() - start
    start, scales = time.process_time(), []
    for sample in samples:
        with detector.open(sample.image) as scene:
            scales.append(choose_scene_scale(detector, scene, options).scales[0])
    # A single image's probe includes its detection at scale 1, which is then reused.
    single_seconds = time.process_time() - start - baseline_seconds
    shared = [
        choices[s.image].scales[0] if choices else x for s, x in zip(samples, scales, strict=True)
    ]
    print_scores("the directory", shared, seconds + single_seconds * (not choices))
    print_scores("each tile", scales, single_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds dota-scenes and dota-tiles")
    parser.add_argument("benchmark", choices=["enlarged", "tiles"])
    parser.add_argument("--weights", type=Path)
    args = parser.parse_args()
    benchmark = benchmark_enlarged if args.benchmark == "enlarged" else benchmark_tiles
    benchmark(args.data, fred.Detector.load(args.weights))
