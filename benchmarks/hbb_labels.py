"""Train on a dataset's oriented labels, then on their horizontal boxes (HBB), and score both."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from fred.labels.dataset import read_dataset
from fred.structures.sample import TRUNCATED


def write_hbb_labels(data: Path, directory: Path) -> Path:
    """Write the train split as five-column YOLO labels, without the truncated objects."""
    dataset = read_dataset(data, split="train")
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    for sample in dataset.samples:
        (directory / "images" / sample.image.name).symlink_to(sample.image.resolve())
        untruncated = sample.select(sample.difficulty != TRUNCATED)
        low, high = (
            untruncated.corners.min(1) / sample.size,
            untruncated.corners.max(1) / sample.size,
        )
        ids = [dataset.class_names.index(name) for name in untruncated.classes]
        table = np.column_stack([ids, (low + high) / 2, high - low])
        np.savetxt(directory / "labels" / f"{sample.image.stem}.txt", table, "%.6g")
    (directory / "data.yaml").write_text(f"train: images\nnames: {dataset.class_names}\n")
    return directory


def run_fred(*args: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "fred", *map(str, args)], text=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="oriented labels, with train and val")
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("--hbb", type=Path, help="existing HBB labels of the train split")
    args, options = parser.parse_known_args()  # the rest is for `fred train`

    datasets = {
        "oriented": args.data / "train",
        "hbb": args.hbb or write_hbb_labels(args.data, args.output / "labels"),
    }
    for name, data in datasets.items():
        run_fred("train", data, "--output", args.output / name, "data.val_fraction=0", *options)
        command = (
            "evaluate",
            args.data,
            "--weights",
            args.output / name,
            "--metric",
            "area",
            "--json",
        )
        means = json.loads(run_fred(*command))
        print(f"| {name} | {means['AP50']:.1f} / {means['AP75']:.1f} |", flush=True)
