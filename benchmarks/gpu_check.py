"""Run the device tests, and time training and detection on this machine's GPU, within ten minutes.

Compilation takes minutes, so the parts prepare in parallel processes, and are then timed one at a
time. The data is generated, so nothing is downloaded.
"""

import argparse
import json
import math
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from fred.cli.messages import exit_on_user_error
from fred.data.synthetic import write_scenes
from fred.modeling.devices import can_compile, get_fastest_dtype, select_device
from fred.utils.files import find_unused_directory

BENCHMARKS = Path(__file__).resolve().parent
TESTS = BENCHMARKS.parent / "tests"
BASELINES = {"nano": "YOLO26n", "small": "YOLO26s"}  # in training
LARGE_PARTS = "R50", "detection", "YOLO26x"
# The parts in `BASELINES` get smaller images and a larger batch: 32 of 640 px by default.
SMALL_SIDE_FRACTION, SMALL_BATCH_FACTOR = 5 / 8, 4
PREPARE_TIMEOUT, TOTAL_TIMEOUT = 420, 580
IS_EMULATED = "emulated_cuda" in sys.modules


def start_process(directory: Path, name: str, *args: object) -> subprocess.Popen:
    runner = [TESTS / "emulated_cuda.py"] if IS_EMULATED else []
    with (directory / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, *map(str, [*runner, *args])],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"TRITON_CACHE_DIR": str(directory / "triton" / name)},  # a first run
            start_new_session=True,  # so that its workers and compilers can be killed with it
        )


def kill_process(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def get_small_shape(side: int, batch: int) -> tuple[int, int]:
    """Return the image side and the batch size of the parts in `BASELINES`."""
    return max(round(side * SMALL_SIDE_FRACTION / 64), 1) * 64, batch * SMALL_BATCH_FACTOR


def run_parts(directory: Path, side: int, batch: int, tests: bool) -> dict[str, str]:
    """Run the timed parts and, with `tests`, the device tests. Return each process's status."""
    processes: dict[str, subprocess.Popen] = {}
    start_time = time.monotonic()

    def start_parts(names: Iterable[str], shape: tuple[int, int]) -> None:
        for name in names:
            arguments = BENCHMARKS / "gpu_parts.py", name, directory, *shape
            processes[name] = start_process(directory, name, *arguments)

    def list_unready_parts() -> list[str]:
        alive = [name for name, process in processes.items() if process.poll() is None]
        return [name for name in alive if not (directory / f"{name}.ready").exists()]

    def wait_until_ready() -> None:
        while list_unready_parts() and time.monotonic() < start_time + PREPARE_TIMEOUT:
            time.sleep(0.5)

    try:
        start_parts(BASELINES, get_small_shape(side, batch))
        wait_until_ready()  # Other parts would slow their first step, which is timed.
        start_parts(BASELINES.values(), get_small_shape(side, batch))
        start_parts(LARGE_PARTS, (side, batch))
        if tests:  # The emulated device cannot run the kernels.
            files = ["on_gpu.py"] if IS_EMULATED else ["on_gpu.py", "layers/test_kernels.py"]
            options = "-q", "-s", f"--basetemp={directory / 'tests'}", *(TESTS / n for n in files)
            processes["tests"] = start_process(directory, "tests", "-m", "pytest", *options)
        wait_until_ready()
        timed_out = list_unready_parts()
        for name in timed_out:
            kill_process(processes[name])
        for name, process in processes.items():
            timeout = max(start_time + TOTAL_TIMEOUT - time.monotonic(), 0)
            try:
                process.communicate(b"\n", timeout)
            except subprocess.TimeoutExpired:
                timed_out.append(name)
                kill_process(process)
    finally:
        for process in processes.values():
            kill_process(process)
    statuses = {
        name: "failed" if process.returncode else "finished" for name, process in processes.items()
    }
    return statuses | dict.fromkeys(timed_out, "timed out")


def format_report(directory: Path, statuses: dict[str, str], side: int, batch: int) -> str:
    metrics = {
        (path.stem, key): value
        for path in directory.glob("*.json")
        for key, value in json.loads(path.read_text()).items()
    }

    def get_metric(part: str, key: str) -> float:
        return metrics.get((part, key), math.nan)

    device, rows = torch.device("cuda"), []
    for name, baseline in BASELINES.items():
        rate, baseline_rate = get_metric(name, "rate"), get_metric(baseline, "rate")
        rows += [
            (f"Training {name}, images per second", rate, ""),
            (f"Training {baseline}-OBB, images per second", baseline_rate, ""),
            (f"Speedup of training {name}", rate / baseline_rate, "2 or more"),
            (f"First step of {name}, seconds", get_metric(name, "first_step"), "30 or less"),
        ]
    network, baseline_network = get_metric("detection", "network"), get_metric("YOLO26x", "network")
    rows += [
        ("R50's network, ms per tile", network, ""),
        ("YOLO26x-OBB's network, ms per tile", baseline_network, ""),
        ("Speedup of R50's network", baseline_network / network, "2 or more"),
        ("R50, pixels to boxes, ms per tile", get_metric("detection", "detection"), "2.1 or less"),
        ("Boxes per tile in that timing", get_metric("detection", "boxes"), ""),
        ("R50, full training step, ms per tile", get_metric("R50", "step"), "9 or less"),
        ("Of that, waiting for the loader", get_metric("R50", "loading"), ""),
        ("R50, peak memory in training, GiB", get_metric("R50", "memory"), ""),
    ]
    small_side, small_batch = get_small_shape(side, batch)
    lines = [
        f"{torch.cuda.get_device_properties(device).name}, {get_fastest_dtype(device)}, "
        f"{'with' if can_compile(device) else 'without'} Triton. "
        f"Batches of {small_batch} x {small_side} px, and for R50 of {batch} x {side} px. "
        f"PyTorch {torch.__version__} on {platform.platform()}.",
        *(["\nThe device is emulated, so the times are meaningless."] if IS_EMULATED else []),
        "\n| | Measured | Target on an H100 |\n|---|---|---|",
        *(f"| {name} | {status} | |" for name, status in statuses.items()),
    ]
    for label, number, target in rows:
        value = "not measured" if math.isnan(number) else f"{number:.2f}"
        lines.append(f"| {label} | {value} | {target} |")
    if "tests" in statuses:
        log = (directory / "tests.log").read_text().splitlines()
        lines += [line for line in log if line.startswith("| Syncs")]
        lines += ["", *(line for line in log if line.startswith(("FAILED", "ERROR"))), *log[-1:]]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="of a tile, in pixels")
    parser.add_argument("--batch", type=int, help="default: 8, or fewer under 32 GiB of memory")
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args()
    start_time = time.monotonic()
    memory = torch.cuda.get_device_properties(select_device("cuda")).total_memory
    batch = args.batch or min(max(memory >> 32, 1), 8)
    directory = find_unused_directory(Path("output/gpu_check")).resolve()
    os.environ["FRED_CACHE"] = str(directory / "cache")
    for side, count in (args.side, batch), get_small_shape(args.side, batch):
        write_scenes(directory / "data" / str(side), count, (side, side), seed=1)
    statuses = run_parts(directory, args.side, batch, not args.no_tests)
    report = format_report(directory, statuses, args.side, batch)
    (directory / "report.md").write_text(report)
    elapsed = time.monotonic() - start_time
    print(f"{report}\nIt took {elapsed:.0f} s. The report and logs are in {directory}")
    sys.exit(0 if set(statuses.values()) == {"finished"} else 1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
