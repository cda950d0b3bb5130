"""The setup and the timers of the benchmarks."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass
class Setup:
    data: Path  # holds dota-scenes, dota-tiles and dota-eval
    work_directory: Path  # temporary; its `tiles` has dota-scenes as 1024 px tiles
    device: torch.device
    r50: Path | None  # a trained R50 model file
    baseline: Path | None = None  # yolo26n-obb.pt; by default, random weights
    runtimes: Sequence[str] = ()  # by default, all that are installed

    @property
    def batch_size(self) -> int:
        return 8 if self.device.type == "cuda" else 1


def measure_seconds(function: Callable[[], Any], repeats: int = 5, warmups: int = 2) -> float:
    """Return the median wall time of a call, including GPU synchronization."""
    times = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmups:])


def measure_command(*args: object) -> tuple[float, float]:
    """Return the wall seconds and peak memory in GB of a `fred` command in a new process."""
    return measure_python("-m", "fred", *args)


def measure_python(*args: object) -> tuple[float, float]:
    """Return the wall seconds and peak memory in GB of Python with these arguments."""
    # A child's peak includes its parent's size at the fork, so a small process starts it.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, sys.executable, *map(str, args)]
    elapsed, kilobytes = subprocess.check_output(command, text=True).split()
    return float(elapsed), int(kilobytes) * 1024 / 1e9


def print_row(name: str, value: str) -> None:
    print(f"| {name} | {value} |", flush=True)
