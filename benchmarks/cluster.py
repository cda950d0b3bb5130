"""Measures `fred detect --scheduler` with worker processes on the loopback address.

    python benchmarks/cluster.py [speedup] [raster-speedup] [recovery] [scaling]

Each speedup needs two idle cores, for under 3 minutes.
The scenes are generated, and the client is a new process.
"""

import argparse
import copy
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
from distributed import Client, LocalCluster
from pyarrow import parquet

from fred.data.synthetic import make_scene
from fred.pipelines.scene_processing import SceneProcessor

# This small model keeps the workers' time low, and detects the objects of generated scenes.
SMALL_MODEL = Path(__file__).resolve().parents[1] / "tests/fixtures/graph_format_2.onnx"
# The peak memory of `getrusage` would include the parent's size at the fork.
CLIENT = """
import json, pathlib, re, sys, time
from fred.cli.main import main
try:
    main(sys.argv[1:])
finally:
    peak = re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
    print(json.dumps([time.process_time(), int(peak) / 1024]))
"""


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the client
    megabytes: float  # the client's peak
    log: str


def print_row(name: str, value: object) -> None:
    print(f"| {name} | {value} |", flush=True)


def write_scenes(directory: str, count: int, size: int, repeats: int = 1) -> str:
    """Write GeoTIFFs side by side. Each is a generated image, repeated along both axes."""
    Path(directory).mkdir()
    images = [make_scene(np.random.default_rng(n), (size, size))[0] for n in range(min(count, 8))]
    side = size * repeats
    profile = dict(
        width=side, height=side, count=3, dtype="uint8", crs="EPSG:32633", tiled=side > 256
    )
    for index in range(count):
        x, y = 0.3 * side * (index % 100), 0.3 * side * (index // 100)
        transform = rasterio.Affine(0.3, 0, 4e5 + x, 0, -0.3, 5e6 - y)
        with rasterio.open(f"{directory}/{index}.tif", "w", **profile, transform=transform) as file:
            file.write(np.tile(images[index % 8].transpose(2, 0, 1), (1, repeats, repeats)))
    return directory


@contextmanager
def start_cluster(worker_count: int) -> Iterator[Client]:
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def start_detect(client: Client | None, output: str, *args: object) -> subprocess.Popen[str]:
    options = ["--output", output, "--format=geoparquet", "--precision=fp32", "--scales=1"]
    options += ["--scheduler", client.scheduler.address] if client else []
    command = [sys.executable, "-c", CLIENT, "detect", *map(str, args), *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_detect(client: Client | None, output: str, *args: object, status: int = 0) -> Run:
    start, process = time.perf_counter(), start_detect(client, output, *args)
    out, log = process.communicate()
    if process.returncode != status:
        raise RuntimeError(log)
    return Run(time.perf_counter() - start, *json.loads(out), log)


def compare_boxes(output: str, expected_output: str) -> str:
    actual, expected = (
        parquet.read_table(f"{o}/detections.parquet") for o in (output, expected_output)
    )
    return f"{'equal' if actual.equals(expected) else 'DIFFERENT'} ({len(expected):,} boxes)"


def get_worker_cpu_seconds(client: Client) -> np.ndarray:
    return np.array([*client.run(time.process_time).values()])


def measure_speedup(seconds: float, is_one_raster: bool) -> None:
    """Time the bundled model on an input that takes one worker about `seconds`."""
    prefix, wall_seconds = "raster" if is_one_raster else "scenes", []
    warmup = write_scenes(f"{prefix}-warmup", 4, 1024)
    for worker_count in (1, 2):
        with start_cluster(worker_count) as client:
            run_detect(client, f"{warmup}-{worker_count}", warmup)
            if worker_count == 1:
                start = get_worker_cpu_seconds(client)
                run_detect(client, f"{warmup}-again", warmup)
                count = round(4 * seconds / (get_worker_cpu_seconds(client) - start).sum())
                # Tiles overlap, and a smaller raster is not split.
                repeats = max(int(0.78 * count**0.5), 5) if is_one_raster else 1
                count = 1 if is_one_raster else count
                write_scenes(prefix, count, 1024, repeats)
            start, scheduler_start = get_worker_cpu_seconds(client), time.process_time()
            run = run_detect(client, f"{prefix}-{worker_count}", prefix)
            workers = (get_worker_cpu_seconds(client) - start).round(1).tolist()
            wall_seconds.append(run.seconds)
            print_row(
                f"{count} scene(s) of {1024 * repeats} px, {worker_count} worker(s)",
                f"{run.seconds:.1f} s; CPU seconds: workers {workers}, client "
                f"{run.cpu_seconds:.1f}, scheduler {time.process_time() - scheduler_start:.1f}",
            )
    print_row("Speed-up", f"{wall_seconds[0] / wall_seconds[1]:.2f}")
    print_row("Boxes", compare_boxes(f"{prefix}-2", f"{prefix}-1"))


def measure_recovery(scene_count: int = 120) -> None:
    args = write_scenes("recovery", scene_count, 128), "--weights", SMALL_MODEL
    Path("recovery/corrupt.tif").write_bytes(Path("recovery/0.tif").read_bytes()[:9000])
    run_detect(None, "expected", *args, status=1)
    with start_cluster(2) as client:
        run_detect(client, "cluster", *args, status=1)
        print_row("Cluster against one process", compare_boxes("cluster", "expected"))
        lines = Path("cluster/failed.txt").read_text().splitlines()
        print_row("Failed scenes", [Path(line).name for line in lines if line[0] != "#"])
        large = write_scenes("split", 1, 1024, 6)
        run_detect(None, "split-expected", large), run_detect(client, "split-cluster", large)
        print_row(
            "Split raster against one process", compare_boxes("split-cluster", "split-expected")
        )
        for victim in ("worker", "client"):
            worker_pid, process = (
                min(client.run(os.getpid).values()),
                start_detect(client, victim, *args),
            )
            while (saved_count := len([*Path(victim).glob(".fred/scenes/*")])) < scene_count / 4:
                time.sleep(0.02)
            os.kill(worker_pid if victim == "worker" else process.pid, signal.SIGKILL)
            process.communicate()
            run_detect(client, victim, *args, "--resume", status=1)
            name = f"A {victim} killed after {saved_count} of {scene_count} scenes, then --resume"
            print_row(name, compare_boxes(victim, "expected"))


def reuse_first_outcome() -> None:
    """Make this worker detect once, and return that outcome for every later scene."""
    process_scene, outcomes = SceneProcessor.process_scene, []

    def process_copy(processor: SceneProcessor, detector: Any, task: Any, *args: Any) -> Any:
        if not outcomes:
            outcomes.append(process_scene(processor, detector, task, *args))
        outcome = copy.deepcopy(outcomes[0])
        outcome.record.table["image"][:] = task.image
        return outcome

    SceneProcessor.process_scene = process_copy


def measure_scaling(scene_counts: tuple[int, int]) -> None:
    """Measure the client on small scenes. The time of a run on one scene is subtracted.

    The scenes are hard links to one raster, which each worker detects once. The client's work is
    the same as for distinct rasters, and the workers are fast enough to saturate it.
    """
    paths = [Path(write_scenes("small", 1, 384), "0.tif")]
    for index in range(1, scene_counts[1]):
        paths.append(Path(f"small/{index}.tif"))
        paths[-1].hardlink_to(paths[0])
    runs, model = {}, ("--weights", SMALL_MODEL)
    with start_cluster(2) as client:
        client.run(reuse_first_outcome)
        for count in (1, 1, *scene_counts):  # The first run warms up the workers and the caches.
            Path(f"{count}.txt").write_text("\n".join(map(str, paths[:count])))
            start = time.process_time()
            run = run_detect(client, f"small-{count}", f"{count}.txt", *model)
            scheduler_seconds = time.process_time() - start
            if count == 1:
                startup_seconds = run.cpu_seconds
                continue
            runs[count] = 1000 * (run.cpu_seconds - startup_seconds) / count, run.megabytes
            box_count = parquet.read_metadata(f"small-{count}/detections.parquet").num_rows
            print_row(
                f"{count:,} scenes, {box_count:,} boxes",
                f"client: {runs[count][0]:.2f} CPU ms per scene, {run.megabytes:.0f} MB; "
                f"scheduler: {1000 * scheduler_seconds / count:.2f} CPU ms per scene",
            )
        ratios = np.divide(*(runs[count] for count in scene_counts[::-1]))
        print_row("Ratio of time per scene, and of memory", "{:.2f}, {:.2f}".format(*ratios))
        run = run_detect(client, f"small-{count}", f"{count}.txt", *model, "--resume")
        if f"{count} skipped" not in run.log:
            raise RuntimeError(run.log)
        print_row(f"--resume of {count:,}", f"{run.seconds:.1f} s ({run.cpu_seconds:.1f} CPU s)")


def main() -> None:
    parts = {
        "speedup": lambda: measure_speedup(args.seconds, is_one_raster=False),
        "raster-speedup": lambda: measure_speedup(args.seconds, is_one_raster=True),
        "recovery": measure_recovery,
        "scaling": lambda: measure_scaling((args.scenes // 10, args.scenes)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    parser.add_argument("--seconds", type=float, default=80, help="one worker's time in a speedup")
    parser.add_argument("--scenes", type=int, default=10_000, help="the larger count of scaling")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in args.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
