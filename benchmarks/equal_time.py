"""Train YOLO26n-OBB from scratch for a fixed time, and score it with FRED's evaluator."""

import argparse
import tempfile
from pathlib import Path

from baseline import build_training_options, load_yolo, score_baseline

from fred.labels.dataset import read_dataset
from fred.machine import reuse_freed_memory
from fred.modeling.devices import select_device
from fred.structures.sample import TRUNCATED

# Ultralytics' defaults are for hundreds of epochs: they would step once in 64 images, warm up
# for a third of this run, and never use mosaics.
_SHORT_RUN = dict(
    batch=8, nbs=8, optimizer="AdamW", lr0=0.002, warmup_epochs=0.5, warmup_bias_lr=0.0
)
_AUGMENTATION = dict(degrees=180, flipud=0.5, close_mosaic=2)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of tiles, with train and val")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    reuse_freed_memory()
    train, val = (read_dataset(args.data / split) for split in ("train", "val"))
    names, device = train.class_names, str(select_device(args.device))
    # Ultralytics cannot ignore an object, and its tiling drops truncated ones.
    samples = [sample.select(sample.difficulty != TRUNCATED) for sample in train.samples]
    work_directory = Path(tempfile.mkdtemp())
    if (baseline := load_yolo("n", work_directory)) is None:
        raise SystemExit(1)
    options = build_training_options(work_directory / "run", samples, names)
    baseline.train(time=args.minutes / 60, device=device, **options, **_SHORT_RUN, **_AUGMENTATION)
    print(f"{baseline.trainer.epoch + 1} epochs; the run is in {work_directory}")

    print(score_baseline(type(baseline)(baseline.trainer.last), val).table())
