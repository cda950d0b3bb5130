"""Simulate a click on each object, and compare the resulting boxes and models with box labels."""

import argparse
import time
from pathlib import Path

import numpy as np
from finetuning import fine_tune_fred

from fred import Detector
from fred.geometry import compute_long_axes, compute_polygon_iou, fit_rectangles
from fred.inference.labeling.conversion import orient_samples
from fred.labels.dataset import read_dataset
from fred.machine import reuse_freed_memory
from fred.modeling.sam import SamSegmenter
from fred.outputs.tables import write_table
from fred.structures.sample import Sample

_MAX_OFFSET = 0.1  # A click is uniform in a disc around the center, of this fraction of the length.
# Each dataset's val directory, initial weights, scale and steps. The starter has seen HIT-UAV.
_DATASETS = {
    "hrsc": ("few-labels/hrsc", "starter", 0.5, 400),
    "ssdd": ("ssdd", "starter", 1, 400),
    "hit": ("few-labels/hit", "bundled", 1, 100),
}
_SHORT_RUN = {"train.refit": 0, "dataloader.mapper.crop_size": 161}
# The second boxes come from the model of "train-on-clicks".
_STEPS = "boxes", "sam-boxes", "train-on-boxes", "train-on-clicks", "train-with-sam", "second-boxes"


def write_clicks(samples: list[Sample], directory: Path) -> Path:
    """Write a dataset with a CSV file of simulated clicks for each image, unless it exists."""
    rng = np.random.default_rng(0)
    for sample in samples if not directory.exists() else ():
        boxes = fit_rectangles(sample.corners)
        areas, turns = rng.random((2, len(boxes)))
        radii = _MAX_OFFSET * compute_long_axes(boxes)[1] * np.sqrt(areas)
        clicks = boxes.mean(1) @ (1, 1j) + radii * np.exp(2j * np.pi * turns)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / sample.image_name).symlink_to(sample.image.resolve())
        columns = {"x": clicks.real, "y": clicks.imag, "class": sample.classes}
        write_table(directory / f"{sample.name}.csv", columns)
    return directory


def describe_ious(boxes: list[Sample], ground_truth: list[Sample]) -> str:
    """Return the median IoU, the percentage over 0.5, and what the review lists."""
    first, second = (np.concatenate([s.corners for s in part]) for part in (boxes, ground_truth))
    ious = compute_polygon_iou(first, fit_rectangles(second))
    is_listed = np.concatenate([sample.get_extra("doubt") for sample in boxes]).astype(bool)
    return (
        f"{np.median(ious):.2f}, {np.mean(ious > 0.5):.0%} | {is_listed.mean():.0%} listed, "
        f"with {is_listed[ious <= 0.5].mean():.0%} of those under 0.5"
    )


def run_step(step: str, name: str, data: Path, output: Path) -> str:
    val_directory, weights, scale, step_count = _DATASETS[name]
    boxes = data / "few-labels" / name / "train"
    ground_truth = read_dataset(boxes).samples
    clicks = write_clicks(ground_truth, output / "clicks")
    if step == "second-boxes":
        weights = str(output / "train-on-clicks")
    if step.startswith("train"):
        settings = _SHORT_RUN | {"data.scale": scale, "train.max_iter": step_count}
        settings |= {"data.sam": True} if step == "train-with-sam" else {}
        train = boxes if step == "train-on-boxes" else clicks
        scores, _ = fine_tune_fred(weights, train, data / val_directory, settings, output / step)
        return f"{scores.means['AP50']:.1f} / {scores.means['AP75']:.1f}"
    detector = Detector.load(weights, "cpu", "fp32")
    segmenter = SamSegmenter("cpu") if step == "sam-boxes" else None
    converted = orient_samples(read_dataset(clicks).samples, detector, None, segmenter)
    return describe_ious(converted, ground_truth)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with few-labels and ssdd")
    parser.add_argument("output", type=Path, help="a directory for the clicks and the runs")
    parser.add_argument("--sets", nargs="+", choices=_DATASETS, default=list(_DATASETS))
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_STEPS)
    args = parser.parse_args()

    reuse_freed_memory()
    for name in args.sets:
        for step in args.steps:
            start = time.process_time()
            result = run_step(step, name, args.data, args.output / name)
            print(
                f"| {name} | {step} | {result} | {time.process_time() - start:.0f} s |", flush=True
            )
