"""Time FRED and its baselines, and print the rows of docs/performance.md."""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from commands import benchmark_commands, benchmark_large_scenes
from detection import benchmark_detection, benchmark_precision
from input_shapes import benchmark_input_shapes
from timing import Setup, measure_command
from training import benchmark_crowded_tiles, benchmark_training

from fred.inference.backends.factory import RUNTIMES
from fred.machine import reuse_freed_memory
from fred.modeling.devices import select_device

PARTS = {
    "detection": benchmark_detection,
    "precision": benchmark_precision,
    "training": benchmark_training,
    "crowding": benchmark_crowded_tiles,
    "commands": benchmark_commands,
    "scenes": benchmark_large_scenes,
    "shapes": benchmark_input_shapes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds dota-scenes, dota-tiles and dota-eval")
    parser.add_argument("--r50", type=Path, metavar="FILE", help="a trained R50 model file")
    parser.add_argument("--peer", type=Path, metavar="FILE", help="yolo26n-obb.pt")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES[1:], default=[])
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    reuse_freed_memory()  # from the start, so that it applies to the baselines too
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["FRED_CACHE"] = work_directory
        data, device = args.data.resolve(), select_device(args.device)
        setup = Setup(data, Path(work_directory), device, args.r50, args.peer, args.runtimes)
        measure_command("split", setup.data / "dota-scenes", setup.work_directory / "tiles")
        print(f"PyTorch {torch.__version__}, {setup.device}, {torch.get_num_threads()} threads")
        for name in args.only:
            print(f"\n| {name} | |\n|---|---|")
            PARTS[name](setup)
