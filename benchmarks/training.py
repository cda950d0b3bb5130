"""Full training steps on 1024 px tiles: loading, assignment, losses and optimizer."""

import shutil
import statistics
import time
import warnings
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from baseline import build_training_options, load_yolo
from detectron2.engine import HookBase
from direct_port import DirectPort
from timing import Setup, measure_seconds, print_row

from fred.config import load_config
from fred.engine.trainer import Trainer
from fred.labels.dataset import read_dataset

_STEPS, _WARMUPS = 14, 4


class _StepTimer(HookBase):
    def __init__(self) -> None:
        self.times: list[float] = []

    def after_step(self) -> None:
        self.times.append(time.perf_counter())

    def get_step_seconds(self) -> float:
        return statistics.median(np.diff(self.times[_WARMUPS:]))


def _time_fred_step(setup: Setup, model: str, data: Path, batch: int, *overrides: str) -> float:
    output = setup.work_directory / "run"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    settings = [
        f"data.root={data}",
        "data.val_fraction=0",
        f"train.output_dir={output}",
        f"train.device={setup.device}",
        "dataloader.mapper.crop_size=1025",
        f"dataloader.total_batch_size={batch}",
        f"train.max_iter={_STEPS}",
    ]
    cfg = load_config(model, [*settings, *overrides])
    trainer, timer = Trainer(cfg), _StepTimer()
    trainer.register_hooks([timer])
    trainer.resume_or_load(False)
    trainer.train()
    return timer.get_step_seconds()


def _time_baseline_step(setup: Setup, size: str, batch: int) -> float | None:
    if (baseline := load_yolo(size, setup.work_directory)) is None:
        return None
    dataset = read_dataset(setup.work_directory / "tiles")
    root = setup.work_directory / f"yolo26{size}"
    samples = list(islice(cycle(dataset.samples), _STEPS * batch))
    options = build_training_options(root, samples, dataset.class_names)

    class StopTraining(Exception):
        pass

    def stop_training(_: object) -> None:
        raise StopTraining

    timer = _StepTimer()
    baseline.add_callback("on_train_batch_end", lambda _: timer.after_step())
    baseline.add_callback("on_train_epoch_end", stop_training)
    try:
        baseline.train(batch=batch, device=str(setup.device), **options)
    except StopTraining:
        return timer.get_step_seconds()
    return None


def _write_object_grid(setup: Setup, object_count: int) -> Path:
    directory = setup.work_directory / f"grid{object_count}"
    directory.mkdir()
    (directory / "a.png").symlink_to(next((setup.work_directory / "tiles/images").iterdir()))
    side = int(np.ceil(object_count**0.5))
    centers = (np.indices((side, side)).reshape(2, -1).T[:object_count] + 0.5) * 1024 / side
    corners = centers[:, None] + [[-8, -4], [8, -4], [8, 4], [-8, 4]]
    np.savetxt(directory / "a.txt", corners.reshape(-1, 8), "%.1f " * 8 + "car")
    return directory


def benchmark_training(setup: Setup) -> None:
    is_gpu = setup.device.type == "cuda"
    model, size, batch = ("R50", "x", 8) if is_gpu else ("nano", "n", 4)

    def print_step_time(name: str, seconds: float | None) -> None:
        if seconds:
            print_row(
                f"{name}, batch {batch}",
                f"{1000 * seconds / batch:.1f} ms per tile, {batch / seconds:.2f} per second",
            )

    for compiled in (False, True) if is_gpu else (False,):
        seconds = _time_fred_step(
            setup, model, setup.work_directory / "tiles", batch, f"train.compile={compiled}"
        )
        print_step_time(f"FRED {model}, compiled" if compiled else f"FRED {model}", seconds)
    if is_gpu:
        print_row("FRED R50, peak memory", f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        with warnings.catch_warnings(action="ignore"):
            port = DirectPort().to(setup.device)
            x = torch.randn(batch, 3, 1025, 1025, device=setup.device)
            print_step_time(
                "Direct port, forward and backward",
                measure_seconds(lambda: sum(y.mean() for y in port(x)).backward()),
            )
    print_step_time(
        f"YOLO26{size}-OBB, Ultralytics' trainer", _time_baseline_step(setup, size, batch)
    )


def benchmark_crowded_tiles(setup: Setup) -> None:
    no_augmentation = [
        "dataloader.mapper.rotate=False",
        "dataloader.mapper.scale_range=[1,1]",
        "dataloader.mapper.crop_size=null",
    ]
    directories = [_write_object_grid(setup, object_count) for object_count in (20, 2000)]
    for model in ("nano", "R50"):
        sparse, crowded = (
            _time_fred_step(setup, model, directory, setup.batch_size, *no_augmentation)
            for directory in directories
        )
        print_row(
            f"{model} step with 20 and 2,000 objects",
            f"{1000 * sparse:.0f} and {1000 * crowded:.0f} ms: {crowded / sparse:.2f} times",
        )
