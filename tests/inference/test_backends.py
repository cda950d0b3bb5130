"""Exported graphs as backends."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from helpers import FIXTURE_MODEL, ROOT, compute_match_fraction, make_image, run_fred, run_python
from output_helpers import read_csv, save_image

from fred import Detector, InputError
from fred.evaluation.rotation import count_matches
from fred.inference.backends.canonical_orientation import find_canonical_rotation
from fred.inference.model_paths import BUNDLED_MODEL_PATH, find_exported_graph
from fred.inference.postprocessing import RawPredictions
from fred.modeling.model_file import load_model, save_model

RUNTIMES = "onnxruntime", "openvino"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run directory with the fixture model and its freshly exported graph."""
    directory = tmp_path_factory.mktemp("run")
    shutil.copy(FIXTURE_MODEL, directory / "model.safetensors")
    assert run_fred("export", directory).status == 0
    return directory


@pytest.fixture(scope="module", params=RUNTIMES)
def exported(run_directory, request):
    return Detector.load(run_directory / "model.onnx", precision="fp32", runtime=request.param)


@pytest.mark.parametrize("size", [(320, 256), (301, 200), (257, 129), (700, 411)])
def test_exported_graph_matches_model_file(exported, detector, size):
    actual, expected = (item(make_image(size), tile_size=384) for item in (exported, detector))
    assert exported.info == detector.info and compute_match_fraction(actual, expected) == 1
    order, expected_order = (
        np.argsort(item.corners.mean(1) @ [1, 0.37]) for item in (actual, expected)
    )
    assert np.allclose(actual.points[order], expected.points[expected_order], atol=0.05)
    assert np.isfinite(actual.headings).any()
    assert np.allclose(
        actual.headings[order], expected.headings[expected_order], atol=0.5, equal_nan=True
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_stored_format_2_graph_matches_model_file(detector, runtime):
    stored = Detector.load(ROOT / "tests/fixtures/graph_format_2.onnx", "cpu", "fp32", runtime)
    assert (
        stored.info == detector.info
        and compute_match_fraction(stored(make_image()), detector(make_image())) == 1
    )


def test_graph_reads_no_shape_from_a_convolution(run_directory):
    nodes = onnx.load(run_directory / "model.onnx").graph.node
    maps = {node.output[0] for node in nodes if node.op_type in ("Conv", "Relu")}
    sources = {node.input[0] for node in nodes if node.op_type == "Shape"}
    assert "canvas" in sources and not sources & maps


def test_graph_is_equivariant_to_90_degree_rotations(exported):
    image = make_image((301, 200))
    for rotation_count in (1, 2, 3):
        results = exported(image), exported(np.rot90(image, rotation_count))
        match_count, total = count_matches(
            *results, (301, 200), 90 * rotation_count, max_distance=0.05, score=0.001
        )
        assert match_count == total >= 5


@pytest.mark.parametrize("size", [(1, 1), (20, 30), (33, 400), (64, 64)])
def test_graph_accepts_tiny_and_blank_images(exported, trained_model, size):
    noise = np.random.uniform(0, 255, (*size, 3)).astype(np.float32)
    expected, _ = trained_model.preprocess([torch.from_numpy(noise).permute(2, 0, 1)])
    assert np.allclose(exported.backend.build_canvas(noise), expected, atol=1e-5)
    assert len(exported(np.full((*size, 3), 120, np.uint8), score=0.9)) == 0


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_rotated_tiles_have_one_canonical_orientation(channels):
    tile = np.random.randint(0, 256, (40, 40, channels), np.uint8)
    copies = [np.ascontiguousarray(np.rot90(tile, rotation_count)) for rotation_count in range(4)]
    first, *others = (np.rot90(item, find_canonical_rotation(item)) for item in copies)
    assert all(np.array_equal(first, other) for other in others)


@pytest.fixture(scope="module")
def int8_graph(run_directory, scenes, tmp_path_factory):
    """The output of `fred export --int8`. The slow tracing step reuses the exported graph."""
    directory = tmp_path_factory.mktemp("int8")
    shutil.copy(FIXTURE_MODEL, directory / "model.safetensors")
    with patch(
        "fred.export.graphs.trace_graph", return_value=onnx.load(run_directory / "model.onnx")
    ):
        result = run_fred("export", directory, "--int8", scenes / "train")
    assert result.status == 0, result.err
    assert [path.name for path in directory.glob("*.onnx")] == ["model-int8.onnx"]
    return directory / "model-int8.onnx"


def test_int8_export_quantizes_the_weights_of_every_convolution(int8_graph):
    graph = onnx.load(int8_graph).graph
    producers = {node.output[0]: node for node in graph.node}
    dtypes = {tensor.name: tensor.data_type for tensor in graph.initializer}
    weights = [producers[node.input[1]].input[0] for node in graph.node if node.op_type == "Conv"]
    assert {dtypes[name] for name in weights} == {onnx.TensorProto.INT8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing"], "missing: is not a directory of images"),
        (["."], "is not a directory of images"),
        ([".", "--size", "64"], "--int8 does not go with"),
        ([".", "--format", "yolo-onnx"], "--int8 does not go with"),
    ],
)
def test_int8_export_rejects_invalid_options(options, message):
    result = run_fred("export", FIXTURE_MODEL, "--output", "m.onnx", "--int8", *options)
    assert result.status == 1 and message in result.err and not Path("m.onnx").exists()


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_int8_graph_matches_fp32_and_is_exactly_equivariant(int8_graph, detector, runtime):
    quantized, image = Detector.load(int8_graph, runtime=runtime), make_image()
    assert (
        quantized.backend.precision == "int8" and "source" not in quantized.backend.session.metadata
    )
    assert (
        compute_match_fraction(
            quantized(image), detector(image), pixel_tolerance=2, score_tolerance=0.1
        )
        > 0.8
    )
    results = quantized(image), quantized(np.rot90(image))
    match_count, total = count_matches(*results, (320, 256), 90, max_distance=0.001, score=0)
    assert match_count == total >= 5


def test_model_file_uses_its_graph_until_it_changes(run_directory):
    copy = shutil.copytree(run_directory, Path("run"))
    assert Detector.load(copy, "cpu").backend.runtime in RUNTIMES
    model, info = load_model(copy / "model.safetensors")
    save_model(copy / "model.safetensors", model, replace(info, tile_size=777))
    changed = Detector.load(copy, "cpu")
    assert changed.backend.runtime == "torch" and changed.info.tile_size == 777
    with pytest.raises(InputError, match="run `fred export"):
        Detector.load(copy, runtime="onnxruntime")


def test_bundled_graph_matches_bundled_model():
    graph = find_exported_graph(BUNDLED_MODEL_PATH)
    assert graph, "run tools/export_bundled.py"
    assert graph.stat().st_size <= 5e6  # Filters are not expanded, and large tensors are in fp16.
    backend, (model, info) = (
        Detector.load(graph, "cpu", "fp32").backend,
        load_model(BUNDLED_MODEL_PATH),
    )
    assert backend.info == info
    canvas = backend.build_canvas(make_image((200, 151)))
    actual = RawPredictions(
        *backend.session.run({"canvas": canvas, "least": np.array(0.03, np.float32)})
    )
    with torch.no_grad():
        expected = model.predict(torch.from_numpy(canvas), 0.03)
    assert len(actual.scores) > 10 and np.allclose(actual.scores, expected.scores, atol=1e-3)
    assert np.allclose(actual.points, expected.points, atol=0.05)


def test_export_does_not_overwrite_user_files(run_directory):
    Path("user.onnx").write_text("user data")
    Path("other.yaml").write_text("user data")
    for options in (["user.onnx"], ["other.onnx", "--format", "yolo-onnx"]):
        result = run_fred("export", run_directory, "--output", *options)
        assert result.status == 1 and "will not be replaced" in result.err
    assert Path("user.onnx").read_text() == Path("other.yaml").read_text() == "user data"
    assert (
        "must end in .onnx"
        in run_fred("export", run_directory, "--output", run_directory / "model.safetensors").err
    )


def test_workers_open_onnx_sessions_without_pytorch(run_directory):
    for seed in range(16):
        save_image(f"in/{seed}.png", (160, 128), seed)
    Path("run").symlink_to(run_directory)
    script = """
import sys
sys.modules.update(torch=None, detectron2=None, matplotlib=None)
from fred.cli.main import main
from fred.inference.detector import Detector
from fred.inference import workers
load = Detector.load
Detector.load = lambda path, *_, **__: load(path, runtime="onnxruntime", threads=threads)
start = workers._start_worker
workers._start_worker = lambda *args: (print("worker", flush=True), start(*args))
for threads in (2, 1):
    main(f"detect in --weights run --format table --format png --output {threads}".split())"""
    result = run_python("-c", script)
    assert result.status == 0 and result.out.count("worker") == 2, result.err
    parallel, serial = (read_csv(f"{threads}/detections.csv") for threads in (2, 1))
    assert parallel and [row["image"] for row in parallel] == [row["image"] for row in serial]
    scores = [[float(row["score"]) for row in rows] for rows in (parallel, serial)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
