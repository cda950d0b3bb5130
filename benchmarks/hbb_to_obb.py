"""Measure the IoU with oriented ground truth of HBB labels after `fred convert --weights`."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fred.cli.main import main
from fred.geometry import compute_polygon_iou, fit_rectangles
from fred.labels.dataset import read_dataset
from fred.pipelines.convert import write_dataset
from fred.structures.sample import LabelType

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one split, with oriented labels")
    parser.add_argument("weights", help="a model that was trained on HBB labels")
    args = parser.parse_args()

    ground_truth = read_dataset(args.data)
    hbb_samples = [
        replace(s, label_types=np.full_like(s.label_types, LabelType.HBB))
        for s in ground_truth.samples
    ]
    for sample in hbb_samples:
        low, high = sample.corners.min(1), sample.corners.max(1)
        sample.corners = np.stack([low, high], 1)[:, [[0, 0], [1, 0], [1, 1], [0, 1]], [0, 1]]
    with tempfile.TemporaryDirectory() as directory:
        hbb_directory, obb_directory = Path(directory, "hbb"), Path(directory, "obb")
        write_dataset(replace(ground_truth, splits={"train": hbb_samples}), hbb_directory, "yolo")
        main(
            [
                "convert",
                str(hbb_directory),
                str(obb_directory),
                "--format",
                "coco",
                "--weights",
                args.weights,
            ]
        )
        converted = read_dataset(obb_directory).samples

    gt_boxes = fit_rectangles(np.concatenate([sample.corners for sample in ground_truth.samples]))
    hbb_iou, converted_iou = (
        compute_polygon_iou(np.concatenate([sample.corners for sample in samples]), gt_boxes)
        for samples in (hbb_samples, converted)
    )
    review_reasons = [s.extras.get("doubt", np.full(len(s.corners), None)) for s in converted]
    needs_review = np.concatenate(review_reasons).astype(bool)
    is_low_iou = converted_iou < 0.5
    print(f"Median IoU: {np.median(hbb_iou):.3f} as HBB, {np.median(converted_iou):.3f} converted")
    print(f"Of {len(gt_boxes)} labels, {needs_review.sum()} are listed for review")
    print(f"Of {is_low_iou.sum()} with IoU < 0.5, {(needs_review & is_low_iou).sum()} are listed")
