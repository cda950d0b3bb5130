"""Fine-tune FRED and the pretrained YOLO26n-OBB on 50 labeled images, and score both."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from baseline import build_training_options, load_yolo, score_baseline
from error_analysis import describe_errors

import fred
from fred.config.loading import parse_overrides
from fred.evaluation.average_precision import MIN_EVALUATION_SCORE
from fred.labels.dataset import read_dataset
from fred.machine import reuse_freed_memory

# The directory of each dataset's val split, and the baseline's settings. The thermal frames are
# oblique, so they are not rotated.
_ROTATED = dict(epochs=60, degrees=180, flipud=0.5)
_DATASETS = {
    "hrsc": ("few-labels/hrsc", dict(_ROTATED, imgsz=416)),
    "ssdd": ("ssdd", dict(_ROTATED, imgsz=512)),
    "hit": ("few-labels/hit", dict(epochs=40, imgsz=640)),
}
_FINE_TUNING = dict(batch=8, nbs=8, optimizer="AdamW", lr0=0.001, warmup_bias_lr=0.0)


def fine_tune_baseline(
    baseline: Any, train: Path, val: Path, settings: dict, run_directory: Path
) -> tuple:
    """Return the fine-tuned baseline's scores, and the CPU seconds of its training."""
    dataset = read_dataset(train)
    options = build_training_options(run_directory, dataset.samples, dataset.class_names)
    start = time.process_time()
    baseline.train(device="cpu", **(options | _FINE_TUNING | settings | {"pretrained": True}))
    seconds = time.process_time() - start
    tuned = type(baseline)(baseline.trainer.last)
    return score_baseline(tuned, read_dataset(val, split="val"), settings["imgsz"]), seconds


def fine_tune_fred(
    weights: str, train: Path, val: Path, overrides: dict[str, Any], run_directory: Path
) -> tuple:
    """Return the same for FRED, which also trains on all 50 images and never sees the val split."""
    start = time.process_time()
    settings = {"data.val_fraction": 0, "dataloader.num_workers": 0}  # process_time omits workers
    initial = {"backbone" if weights.startswith("timm/") else "weights": weights}
    run = fred.train(
        train, **initial, output=run_directory, device="cpu", settings=settings | overrides
    )
    seconds = time.process_time() - start
    scores = fred.evaluate(val, run.model, split="val", metric="area", score=MIN_EVALUATION_SCORE)
    return scores, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with few-labels and ssdd")
    parser.add_argument(
        "weights", nargs="+", help="bundled, starter, none, timm/NAME or a YOLO .pt"
    )
    parser.add_argument("--sets", nargs="+", choices=_DATASETS, default=list(_DATASETS))
    parser.add_argument("--settings", nargs="+", default=[], metavar="key=value", help="for FRED")
    args = parser.parse_args()

    reuse_freed_memory()
    scratch = tempfile.TemporaryDirectory()
    for name in args.sets:
        val_directory, settings = _DATASETS[name]
        splits = args.data / "few-labels" / name / "train", args.data / val_directory
        for weights in args.weights:
            run_directory = Path(scratch.name, name, Path(weights).stem)
            if weights.endswith(".pt"):
                baseline = load_yolo("n", Path(scratch.name), Path(weights)) or sys.exit(1)
                scores, seconds = fine_tune_baseline(baseline, *splits, settings, run_directory)
            else:
                overrides = parse_overrides(args.settings)
                scores, seconds = fine_tune_fred(weights, *splits, overrides, run_directory)
            cells = f"{scores.means['AP50']:.1f} / {scores.means['AP75']:.1f} | {seconds / 60:.1f}"
            errors = describe_errors(scores)
            print(f"| {name} | {Path(weights).stem} | {cells} min | {errors} |", flush=True)
