"""Runtime selection, and the device and thread count of each runtime."""

import importlib.util
import os
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import FIXTURE_MODEL, ROOT, compute_match_fraction, make_image, run_python
from output_helpers import run_detect, save_image

from fred import Detector, InputError
from fred.inference import workers
from fred.inference.backends.sessions import import_onnxruntime
from fred.utils import resources

GRAPH = ROOT / "tests" / "fixtures" / "graph_format_2.onnx"
CUDA = "CUDAExecutionProvider"

requires_onnxruntime = pytest.mark.skipif(
    sys.version_info >= (3, 15) and not importlib.util.find_spec("onnxruntime"),
    reason="ONNX Runtime has no wheel for this Python",
)
requires_openvino = pytest.mark.skipif(
    sys.version_info < (3, 15) and not importlib.util.find_spec("openvino"),
    reason="OpenVINO is optional on this Python",
)
RUNTIMES = [
    pytest.param("onnxruntime", marks=requires_onnxruntime),
    pytest.param("openvino", marks=requires_openvino),
]


@pytest.fixture
def without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@requires_openvino
def test_auto_selects_openvino_without_onnxruntime(detector, without_onnxruntime):
    fallback = Detector.load(GRAPH, precision="fp32")
    assert fallback.backend.runtime == Detector.load(GRAPH).backend.runtime == "openvino"
    assert compute_match_fraction(fallback(make_image()), detector(make_image())) == 1


@pytest.mark.parametrize(
    ("option", "package"),
    [("--runtime=onnxruntime", "onnxruntime"), ("--device=cuda", "onnxruntime-gpu")],
)
def test_missing_onnxruntime_error_names_the_package(without_onnxruntime, option, package):
    result = run_detect(save_image("a.png"), option, weights=GRAPH)
    assert result.status == 1 and f"requires the package {package}, " in result.err


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_workers_forked_after_multithreaded_inference_give_the_same_scores(runtime):
    script = f"""
import os, numpy as np, fred
from fred.inference.workers import map_images
detector = fred.Detector.load({str(GRAPH)!r}, "cpu", "fp32", {runtime!r}, threads=2)
image = np.load("image.npy")
expected = detector(image).scores
detect = lambda _: (os.getpid(), detector(image).scores)
results = list(map_images(detect, range(16), lambda _: (160, 128), detector))
assert len(expected) and len(results) == 16
for process_id, scores in [*results, (0, detector(image).scores)]:
    assert process_id != os.getpid() and np.allclose(scores, expected, atol=1e-4)
"""
    np.save("image.npy", make_image((160, 128)))
    result = run_python("-c", script)
    assert result.status == 0, result.err


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: b"some text", "is damaged"),
        (lambda data: data.replace(b"fred_graph", b"some_graph"), "not a graph that FRED runs"),
        (lambda data: data.replace(b'"voting"', b'"vexing"'), "invalid metadata"),
    ],
)
def test_damaged_or_foreign_graph_raises_input_error(runtime, change, message):
    Path("m.onnx").write_bytes(change(GRAPH.read_bytes()))
    with pytest.raises(InputError, match=f"m.onnx: .*{message}"):
        Detector.load("m.onnx", runtime=runtime)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "supports precision .*, got 'fp16'"),
        ({"device": "cuda:x"}, "unknown device"),
        ({"device": "cuda", "runtime": "openvino"}, "requires device 'cpu'"),
        ({"runtime": "torch"}, "requires a model file"),
        ({"runtime": "tensorrt"}, "runtime must be"),
    ],
)
def test_graph_rejects_unsupported_options(options, message):
    with pytest.raises(InputError, match=message):
        Detector.load(GRAPH, **options)


@pytest.fixture
def cuda_session(monkeypatch):
    """Emulate onnxruntime-gpu on the CPU. Set `failure` to "load", "create" or "run"."""
    ort = import_onnxruntime()

    class Session(ort.InferenceSession):
        failure = None

        def __init__(self, graph, options, providers, **_):
            self.is_cuda = providers[0][0] == CUDA and self.failure != "load"
            if self.is_cuda and self.failure == "create":
                raise RuntimeError("invalid device ordinal")
            super().__init__(graph, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return [CUDA] * self.is_cuda + super().get_providers()

        def run(self, *args):
            if self.failure == "run" and not self._enable_fallback:
                raise RuntimeError("out of memory")
            return super().run(*args)

    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", Session)
    return Session


@requires_onnxruntime
@pytest.mark.parametrize(
    ("failure", "cause"),
    [("load", f"{CUDA} failed to load"), ("create", "invalid device"), ("run", "out of memory")],
)
def test_cuda_failure_does_not_fall_back_to_cpu(cuda_session, failure, cause):
    cuda_session.failure = failure
    result = run_detect(save_image("a.png"), "--device", "cuda:1", weights=GRAPH)
    assert result.status == 1 and f"cannot run on cuda:1: {cause}" in result.err
    assert not os.path.exists("out/a.csv")


@requires_onnxruntime
def test_working_cuda_provider_is_accepted(cuda_session):
    detector = Detector.load(GRAPH, "cuda")
    assert detector.backend.device == "cuda" and len(detector(make_image())) >= 5


@requires_onnxruntime
def test_damaged_graph_error_does_not_mention_cuda(cuda_session, tmp_path):
    (tmp_path / "m.onnx").write_text("no graph")
    with pytest.raises(InputError, match="is damaged"):
        Detector.load("m.onnx", "cuda")


@pytest.fixture
def set_thread_limit(monkeypatch):
    """Emulate 8 cores, and return a function that sets OMP_NUM_THREADS."""
    monkeypatch.setattr(resources, "get_core_count", lambda: 8)
    opencv_threads = cv2.getNumThreads()
    yield lambda value: monkeypatch.setenv("OMP_NUM_THREADS", value)
    cv2.setNumThreads(opencv_threads)


@pytest.mark.parametrize(
    ("value", "process_count", "expected"),
    [
        *[("3", 1, 3), (" 3 ", 1, 3), ("3,2", 1, 3), ("64", 1, 8), ("3", 2, 3), ("3", 4, 2)],
        *[("", 1, 8), ("0", 1, 8), ("-1", 1, 8), ("all", 1, 8), ("", 16, 1)],
    ],
)
def test_thread_count_follows_omp_num_threads(set_thread_limit, value, process_count, expected):
    set_thread_limit(value)
    assert resources.get_thread_count(process_count) == expected


@requires_onnxruntime
@pytest.mark.parametrize(("threads", "expected"), [(None, 3), (2, 2)])
def test_onnx_runtime_and_opencv_honor_omp_num_threads(set_thread_limit, threads, expected):
    set_thread_limit("3")
    session = Detector.load(GRAPH, runtime="onnxruntime", threads=threads).backend.session._session
    assert session.get_session_options().intra_op_num_threads == cv2.getNumThreads() == expected


@requires_openvino
def test_openvino_honors_omp_num_threads(set_thread_limit):
    set_thread_limit("1")
    detector = Detector.load(GRAPH, runtime="openvino")
    detector(make_image((64, 64)))
    stages = detector.backend.session._stages
    assert [stage.get_property("INFERENCE_NUM_THREADS") for stage in stages] == [1, 1]


@pytest.mark.torch
def test_pytorch_honors_omp_num_threads(set_thread_limit):
    import torch

    set_thread_limit("3")
    previous = torch.get_num_threads()
    try:
        assert Detector.load(FIXTURE_MODEL, "cpu", runtime="torch").backend.threads == 3
    finally:
        torch.set_num_threads(previous)


def test_one_thread_starts_no_worker_processes(set_thread_limit):
    set_thread_limit("1")
    detector = Detector.load(GRAPH)
    process_ids = workers.map_images(lambda _: os.getpid(), range(64), lambda _: (9, 9), detector)
    assert set(process_ids) == {os.getpid()}
