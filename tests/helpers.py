"""Paths, command runners and comparisons that several test modules use."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import shapely

from fred.cli.main import main
from fred.data.synthetic import make_scene
from fred.evaluation.rotation import count_matches

ROOT = Path(__file__).parents[1]
PAPER_CONFIG = ROOT / "configs" / "paper" / "nano.py"
# Trained on generated scenes, with the gate, voting, headings and a round class.
# Where PyTorch is not installed, `make test-light` names a graph that was exported from it.
FIXTURE_MODEL = Path(os.getenv("FRED_TEST_GRAPH", ROOT / "tests/fixtures/generated.safetensors"))
FORMAT_1_MODEL = ROOT / "tests" / "fixtures" / "format_1.safetensors"
TRAIN_NET = ROOT / "tools" / "train_net.py"
# Overrides for training runs whose accuracy is not tested.
QUICK_OVERRIDES = [
    "dataloader.mapper.crop_size=65",
    "dataloader.total_batch_size=2",
    "test.pictures=1",
]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def _capture_output(function):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            function()
        except SystemExit as exit_error:
            status = exit_error.code if isinstance(exit_error.code, int) else 1
            print(exit_error.code, file=err)
    return CommandResult(status, out.getvalue(), err.getvalue())


def run_fred(*args):
    """Run `fred` in this process."""
    return _capture_output(lambda: main([str(arg) for arg in args]))


def run_script(path, *args):
    """Run a Python script in this process, which avoids importing PyTorch again."""
    with mock.patch.object(sys, "argv", [str(arg) for arg in (path, *args)]):
        return _capture_output(lambda: runpy.run_path(str(path), run_name="__main__"))


def run_python(*args, ranks=1):
    """Run Python in a subprocess, under torchrun if `ranks` > 1."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [sys.executable, *(launcher if ranks > 1 else []), *map(str, args)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=280)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def make_image(size=(320, 256), seed=5):
    return make_scene(np.random.default_rng(seed), size)[0]


def write_raster(path, pixels, **profile):
    import rasterio  # the device tests also run on hosts without rasterio

    pixels = np.atleast_3d(pixels)
    height, width, count = pixels.shape
    shape = dict(width=width, height=height, count=count, dtype=pixels.dtype)
    with rasterio.open(path, "w", **{"driver": "GTiff", **shape, **profile}) as file:
        file.write(pixels.transpose(2, 0, 1))
    return Path(path)


def compute_shapely_iou(first, second):
    a, b = shapely.polygons(np.asarray(first, float)), shapely.polygons(np.asarray(second, float))
    intersection = shapely.area(shapely.intersection(a, b))
    return intersection / (shapely.area(a) + shapely.area(b) - intersection)


def compute_corner_error(first, second):
    """Return the largest nearest-corner distance between paired (N, 4, 2) boxes."""
    first, second = np.asarray(first), np.asarray(second)
    assert first.shape == second.shape and len(first)
    return np.linalg.norm(first[:, :, None] - second[:, None], axis=-1).min(2).max()


def compute_match_fraction(first, second, pixel_tolerance=0.05, score_tolerance=0.001):
    """Return the fraction of two `Detections` of one image that match within the tolerances."""
    match_count, total = count_matches(
        first, second, (1, 1), 0, max_distance=pixel_tolerance, score=score_tolerance
    )
    assert total >= 5
    return match_count / total
