"""Fine-tune with three bands and with four, on scenes whose two classes differ only in band 4."""

import argparse
import warnings
from pathlib import Path

import cv2
import numpy as np
import rasterio

import fred
from fred.data.synthetic import make_scene
from fred.labels.writing import format_dota
from fred.machine import reuse_freed_memory


def write_split(directory: Path, image_count: int, seed: int) -> None:
    """Write 16-bit rasters whose band 4 repeats green, except that it is dark on a "decoy"."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True)
    for index in range(image_count):
        pixels, labels = make_scene(rng, (384, 384))
        labels.classes = rng.choice(np.array(["real", "decoy"], object), len(labels.classes))
        decoys = labels.corners[labels.classes == "decoy"].round().astype(np.int32)
        gain = cv2.fillPoly(np.ones((384, 384), np.float32), list(decoys), 0.3)
        noise = rng.uniform(0, 12, (384, 384, 4))
        stack = 12 * np.dstack([pixels, pixels[..., 1] * gain]) + noise
        path = directory / f"{index}.tif"
        with (
            warnings.catch_warnings(action="ignore"),  # The raster has no georeference.
            rasterio.open(path, "w", "GTiff", 384, 384, 4, dtype="uint16") as file,
        ):
            file.write(stack.transpose(2, 0, 1).astype(np.uint16))
        path.with_suffix(".txt").write_text(format_dota(labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    reuse_freed_memory()
    write_split(args.output / "data/train", 30, seed=1)
    write_split(args.output / "data/val", 10, seed=2)
    for name, bands in (("four", "all"), ("three", None)):
        run = fred.train(
            args.output / "data",
            weights="bundled",
            output=args.output / name,
            bands=bands,
            settings={"train.max_iter": args.steps, "test.metric": "area"},
        )
        print(f"| {name} bands | AP50 {run.scores['AP50']:.1f} |", flush=True)
