"""`--scheduler`, with a Dask scheduler and worker processes on the loopback address."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cv2
import pytest
import shapely
from catalog_helpers import (
    GRAPH,
    assert_no_secret,
    detect_with_graph,
    make_item,
    serve_handler,
    write_items,
)
from helpers import make_image
from output_helpers import read_files, save_geotiff, save_image, save_polygons

from fred.pipelines.detect import detect_files

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def count_model_loads():
    from fred.pipelines.cluster_worker import load_detector

    return load_detector.cache_info().misses


def compare_with_one_process(client, *arguments, status=0):
    """Assert that the cluster writes the files of one process, and return both logs."""
    expected = detect_with_graph(*arguments, "--output=local", status=status)
    actual = detect_with_graph(*arguments, "--scheduler", client.scheduler.address, status=status)
    files, expected_files = read_files("out"), read_files("local")
    assert files.pop("failed.txt", b"").count(b"\n") == expected_files.pop("failed.txt", b"").count(
        b"\n"
    )
    assert files == expected_files
    return actual, expected


def test_cluster_writes_the_files_of_one_process(client):
    save_geotiff("in/a.tif"), save_geotiff("private/b.tif", seed=6)
    Path("in/corrupt.tif").write_bytes(Path("in/a.tif").read_bytes()[:9000])
    zones = save_polygons("z.geojson", [shapely.box(0, 0, 150, 150)], ["zone"])
    formats = [f"--format={name}" for name in ("geojson", "png", "table", "geoparquet")]
    with serve_handler() as url:
        items = [make_item(name, f"{url}/private/{name}.tif?sig=SECRET") for name in "bc"]
        arguments = "in", write_items("items.json", items), "--zones", zones, *formats
        messages, _ = compare_with_one_process(client, *arguments, status=1)
        assert "2 image(s) done, 0 skipped, 2 failed" in messages and "corrupt.tif" in messages
        assert_no_secret(messages, str(client.get_worker_logs()), str(client.get_scheduler_logs()))

        Path("out/a.png").unlink()
        options = "--scheduler", client.scheduler.address, "--resume"
        assert "2 skipped" in detect_with_graph(*arguments, *options, status=1)
    assert Path("out/a.png").read_bytes() == Path("local/a.png").read_bytes()
    assert max(client.run(count_model_loads).values()) == 1
    assert not any(name.startswith("fred") for name in client.cluster.scheduler.worker_plugins)


@pytest.mark.slow
def test_directory_shares_its_probed_scale(client):
    Path("in").mkdir()
    for name in ("in/a.png", "in/b.png"):
        cv2.imwrite(name, cv2.resize(make_image((128, 64)), None, fx=3, fy=3))
    messages, _ = compare_with_one_process(client, "in")
    assert "Scale of 2 input(s)" in messages and "from the sizes of the objects" in messages


def test_large_raster_is_split_by_windows(client, monkeypatch):
    monkeypatch.setattr("fred.pipelines.cluster._TASK_PIXELS", 2 * 128**2)
    save_geotiff("a.tif", (320, 256))
    aoi = save_polygons("aoi.geojson", [shapely.box(0, 0, 220, 256)], ["west"])
    compare_with_one_process(client, "a.tif", "--tile-size=128", "--scales=1", "--aoi", aoi)
    assert client.cluster.scheduler.task_prefixes["detect_tiles"].state_counts["memory"] > 2


def test_python_call_takes_a_client_and_invalid_requests_fail_once(client):
    summary = detect_files(save_image("a.png"), GRAPH, "out", client=client, precision="fp32")
    assert summary.done == 1 and summary.boxes.total() > 0
    options = "--scheduler", client.scheduler.address
    assert "no class 'car'" in detect_with_graph("a.png", "--classes=car", *options, status=1)
    assert "does not apply to a video" in detect_with_graph("a.mp4", *options, status=1)
    assert "no such scheduler file" in detect_with_graph("a.png", "--scheduler=s.json", status=1)


def wait_for_records(process, count):
    while len(list(Path("out/.fred/scenes").glob("*"))) < count:
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "client"])
def test_killed_process_loses_and_duplicates_no_scene(client, victim):
    for index in range(60):
        save_geotiff(f"in/{index}.tif", seed=index)
    arguments = ["in", "--format=geoparquet", "--format=csv"]
    detect_with_graph(*arguments, "--output=local")
    arguments += ["--scheduler", client.scheduler.address]
    worker_pid = min(client.run(os.getpid).values())
    command = [sys.executable, "-m", "fred", "detect", "--weights", GRAPH, "--precision=fp32"]
    with subprocess.Popen([*command, "--output=out", *arguments]) as process:
        wait_for_records(process, 10)
        os.kill(worker_pid if victim == "worker" else process.pid, signal.SIGKILL)
        assert not Path("out/detections.parquet").exists()
        assert process.wait(120) == (0 if victim == "worker" else -signal.SIGKILL)
    assert " 0 skipped" not in detect_with_graph(*arguments, "--resume")
    assert read_files("out") == read_files("local")


@pytest.mark.slow
def test_scene_that_kills_its_worker_fails_alone(client, monkeypatch):
    class CrashPlugin(distributed.WorkerPlugin):
        def setup(self, worker):
            from fred.pipelines.scene_processing import SceneProcessor

            process_scene = SceneProcessor.process_scene
            SceneProcessor.process_scene = lambda self, detector, task, *args: (
                os._exit(1) if task.name == "crash" else process_scene(self, detector, task, *args)
            )

    client.register_plugin(CrashPlugin())
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    for name in ("a", "b", "crash", "d", "e", "f"):
        save_geotiff(f"in/{name}.tif")
    messages = detect_with_graph("in", "--scheduler", client.scheduler.address, status=1)
    assert (
        "5 image(s) done, 0 skipped, 1 failed" in messages and "crash.tif: each worker" in messages
    )
