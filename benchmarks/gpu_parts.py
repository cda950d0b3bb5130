"""The timed parts of gpu_check.py. Each prepares, waits for a line on stdin, and writes JSON."""

import time

START_TIME = time.monotonic()  # The time to the first step includes the imports.

# ruff: noqa: E402
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from baseline import build_training_options, load_yolo
from detectron2.engine import CallbackHook
from timing import measure_seconds

from fred import Detector
from fred.config import load_config
from fred.engine.distributed import get_loader_worker_count
from fred.engine.trainer import Trainer
from fred.imagery.images import open_scene
from fred.labels.dataset import read_dataset
from fred.modeling.devices import can_compile, get_fastest_dtype, use_precision

DEVICE = torch.device("cuda")
IS_EMULATED = "emulated_cuda" in sys.modules
# The numbers of warm-up calls, of timed calls, and of steps that train R50 to output boxes.
WARMUPS, REPEATS, TRAINING_STEPS = (1, 1, 1) if IS_EMULATED else (8, 20, 300)
# Loaders fill their queues while a part waits, so the first steps after the wait are not timed.
QUEUED_STEPS, TIMED_STEPS = (0, 1) if IS_EMULATED else (70, 80)
STEP_COUNT = WARMUPS + QUEUED_STEPS + TIMED_STEPS
MIN_SCORE = 0.25


def wait_until_scheduled() -> None:
    torch.cuda.synchronize()
    (directory / f"{part}.ready").touch()
    sys.stdin.readline()


def measure_tile_milliseconds(run_batch: Callable[[], object]) -> float:
    return 1000 * measure_seconds(run_batch, REPEATS, WARMUPS) / batch_size


class StopTraining(BaseException):
    """Ends a trainer's loop, which would log an `Exception` as a failure."""


class StepTimer:
    """Measures a trainer's throughput, if it is called after each step, and then stops it."""

    def __init__(self) -> None:
        self.step_count, self.first_step_seconds, self.step_seconds = 0, 0.0, 0.0

    def __call__(self, _: object) -> None:
        self.step_count += 1
        if self.step_count == 1:
            torch.cuda.synchronize()
            self.first_step_seconds = time.monotonic() - START_TIME
        if self.step_count == WARMUPS:
            wait_until_scheduled()
        if self.step_count == WARMUPS + QUEUED_STEPS:
            torch.cuda.synchronize()
            self._start = time.perf_counter()
        if self.step_count == STEP_COUNT:
            torch.cuda.synchronize()
            self.step_seconds = (time.perf_counter() - self._start) / TIMED_STEPS
            raise StopTraining


def build_trainer(model: str, crop: int, steps: int, *overrides: str) -> Trainer:
    settings = [
        f"data.root={directory / 'data' / str(side)}",
        "data.val_fraction=0",
        f"dataloader.mapper.crop_size={crop + 1}",
        f"dataloader.total_batch_size={batch_size}",
        f"train.output_dir={directory / part}",
        f"train.max_iter={steps}",
        "train.kernels=auto",
        "train.cuda_graph=auto",
        "train.ema_decay=0.999",  # as in Ultralytics' trainer
    ]
    return Trainer(load_config(model, [*settings, *overrides]))


def benchmark_training(model: str) -> dict[str, float]:
    trainer, timer = build_trainer(model, side, STEP_COUNT + 1), StepTimer()
    trainer.register_hooks([CallbackHook(after_step=timer)])
    with suppress(StopTraining):
        trainer.train()
    return {
        "first_step": timer.first_step_seconds,
        "rate": batch_size / timer.step_seconds,
        "step": 1000 * timer.step_seconds / batch_size,
        "loading": 1000 * trainer.storage.history("data_time").avg(TIMED_STEPS) / batch_size,
        "memory": torch.cuda.max_memory_reserved() / 2**30,
    }


def benchmark_baseline_training(size: str) -> dict[str, float]:
    """Time Ultralytics' trainer on the same images, with as many workers and a cache in RAM."""
    if not (baseline := load_yolo(size, directory)):
        return {}
    from ultralytics.engine import trainer

    trainer.check_amp = lambda _: True  # The check would download a model.
    dataset, timer = read_dataset(directory / "data" / str(side)), StepTimer()
    samples = list(islice(cycle(dataset.samples), (STEP_COUNT + 1) * batch_size))  # one epoch
    options = build_training_options(directory / part, samples, dataset.class_names)
    options |= dict(batch=batch_size, workers=get_loader_worker_count(DEVICE), device="cuda:0")
    baseline.add_callback("on_train_batch_end", timer)
    with suppress(StopTraining):
        baseline.train(**options)
    return {"rate": batch_size / timer.step_seconds}


def benchmark_detection() -> dict[str, float]:
    build_trainer("R50", min(side, 256), TRAINING_STEPS).train()
    torch.cuda.empty_cache()
    backend = Detector.load(directory / part, "cuda").backend
    model, paths = backend.model, sorted((directory / "data" / str(side) / "images").iterdir())
    tiles = [open_scene(path).read().values for path in paths[:batch_size]]
    if can_compile(DEVICE):
        model.compile_network()

    @torch.inference_mode()
    def run_network(images: torch.Tensor) -> None:
        """Run the network, including classification and refinement where the gate passes."""
        with use_precision(DEVICE, backend.dtype):
            model.predict(images, model.decoding.get_min_score(MIN_SCORE))

    with torch.inference_mode(), use_precision(DEVICE, backend.dtype):
        images = model.preprocess([torch.tensor(tile).permute(2, 0, 1) for tile in tiles])[0]
    boxes = sum(map(len, backend(tiles, MIN_SCORE))) / batch_size
    run_network(images)
    wait_until_scheduled()
    return {
        "network": measure_tile_milliseconds(lambda: run_network(images)),
        "detection": measure_tile_milliseconds(lambda: backend(tiles, MIN_SCORE)),
        "boxes": boxes,
    }


def benchmark_baseline_network() -> dict[str, float]:
    if not (model := load_yolo("x", directory)):
        return {}
    layout = dict(device=DEVICE, memory_format=torch.channels_last)
    network = model.model.fuse().eval().to(**layout)
    network = torch.compile(network) if can_compile(DEVICE) else network
    images = torch.rand(batch_size, 3, side, side).to(**layout)
    with torch.no_grad(), use_precision(DEVICE, get_fastest_dtype(DEVICE)):
        network(images)
        wait_until_scheduled()
        return {"network": measure_tile_milliseconds(lambda: network(images))}


if __name__ == "__main__":
    part, directory, (side, batch_size) = sys.argv[1], Path(sys.argv[2]), map(int, sys.argv[3:])
    parts = {
        **{name: partial(benchmark_training, name) for name in ("nano", "small", "R50")},
        **{f"YOLO26{size}": partial(benchmark_baseline_training, size) for size in "ns"},
        "detection": benchmark_detection,
        "YOLO26x": benchmark_baseline_network,
    }
    (directory / f"{part}.json").write_text(json.dumps(parts[part]()))
