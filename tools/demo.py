#!/usr/bin/env python
"""Generate scenes, train on them, score the model, and check 90-degree equivariance.

Arguments are key=value overrides of configs/demo.py.
"""

import sys
from pathlib import Path

import numpy as np

from fred.cli.messages import configure_logging, exit_on_user_error
from fred.config import load_config
from fred.config.loading import apply_overrides
from fred.config.serialization import CONFIGS
from fred.data.synthetic import make_scene, write_scenes
from fred.engine.run import train
from fred.evaluation.rotation import count_matches, rotate_image
from fred.imagery.images import open_scene
from fred.inference.detector import Detector
from fred.inference.model_paths import MODEL_FILE
from fred.machine import reuse_freed_memory
from fred.utils.errors import TrainingError
from fred.utils.files import find_unused_directory
from fred.visualization.previews import save_visualization


def check_equivariance(run_directory: Path) -> None:
    detector = Detector.load(run_directory / MODEL_FILE, precision="fp32")
    size = 700, 451
    pixels, _ = make_scene(np.random.default_rng(3), size)
    detections = detector(pixels)
    if not len(detections):
        raise TrainingError("the model detects nothing in a new scene; increase train.max_iter")
    save_visualization(
        run_directory / "pictures" / "point_sets.png", open_scene(pixels), detections, points=True
    )
    print(f"\nA new {size[0]} x {size[1]} px scene, rotated by:")
    for degrees in (90, 180, 270):
        rotated = detector(rotate_image(pixels, degrees))
        matched, total = count_matches(
            detections, rotated, size, degrees, max_distance=0.05, score=0.001
        )
        summary = f"{matched} of {total} boxes match within 0.05 px and 0.001 in score"
        print(f"{degrees:>5} degrees: {summary}")


def main(overrides: list[str]) -> None:
    cfg = load_config(CONFIGS / "demo.py")
    cfg.train.output_dir = str(find_unused_directory(Path(cfg.train.output_dir)))
    run_directory = Path(apply_overrides(cfg, overrides).train.output_dir)
    cfg.data.root = str(run_directory / "data")
    write_scenes(run_directory / "data" / "train", 60, (384, 384), seed=1)
    write_scenes(run_directory / "data" / "val", 8, (640, 480), seed=2)
    train(cfg, progress_bar=True)
    check_equivariance(run_directory)
    print(f"\nVisualizations are in {run_directory / 'pictures'}")


if __name__ == "__main__":
    configure_logging()
    reuse_freed_memory()
    with exit_on_user_error():
        main(sys.argv[1:])
