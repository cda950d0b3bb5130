"""Static-shape graphs, run in the programs that they are exported for."""

import json
import math
import sys

import cv2
import numpy as np
import pytest
import yaml
from helpers import ROOT, compute_match_fraction, make_image, run_fred, run_python
from model_helpers import add_second_stage

from fred import Detections, Detector, InputError
from fred.inference.backends.sessions import import_onnxruntime
from fred.modeling.model_file import read_model, save_model

SIZE = 320, 256


@pytest.fixture(
    scope="module", params=["voting", pytest.param("second stage", marks=pytest.mark.slow)]
)
def model(request, tmp_path_factory, trained_model, detector):
    """A model file for each way of decoding, since their graphs use different operators."""
    path = tmp_path_factory.mktemp("yolo") / "model.safetensors"
    network = trained_model if request.param == "voting" else add_second_stage(trained_model)
    save_model(path, network, detector.info)
    return path


@pytest.fixture(scope="module")
def expected(model):
    return Detector.load(model, device="cpu", precision="fp32")(make_image(SIZE), score=0.3)


@pytest.fixture(scope="module")
def yolo_path(model):
    result = run_fred("export", model, "--format", "yolo-onnx", "--size", "320,256")
    assert result.status == 0, result.err
    return model.with_name("model-yolo.onnx")


def apply_opencv_nms(boxes, scores, labels):
    """Return the `Detections` that OpenCV's NMS keeps of rotated rectangles."""
    kept = []
    for label in set(labels):
        class_indices = np.flatnonzero(labels == label)
        selected = cv2.dnn.NMSBoxesRotated(
            [boxes[i] for i in class_indices], scores[class_indices].tolist(), 0.3, 0.3
        )
        kept += list(class_indices[list(selected)])
    corners = np.array([cv2.boxPoints(boxes[index]) for index in kept], float)
    return Detections(corners, scores[kept], labels[kept], list("abcd"))


def test_opencv_runs_the_yolo_graph(yolo_path, expected):
    network = cv2.dnn.readNetFromONNX(str(yolo_path))
    network.setInput(cv2.dnn.blobFromImage(make_image(SIZE), 1 / 255))
    (table,) = network.forward()
    assert len(table) == 4 + 4 + 1 and np.isfinite(table).all()
    boxes = [((x, y), (w, h), math.degrees(angle)) for x, y, w, h, *_, angle in table.T.tolist()]
    actual = apply_opencv_nms(boxes, table[4:-1].max(0), table[4:-1].argmax(0))
    assert compute_match_fraction(actual, expected) == 1


@pytest.mark.parametrize("model", ["voting"], indirect=True)
def test_ultralytics_loads_the_yolo_graph_offline(model, yolo_path, detector, expected):
    # Importing Ultralytics patches PyTorch, OpenCV and Pillow, so it gets its own process.
    script = f"""
import os, pathlib, sys
import numpy as np

def exit_on_network_access(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("network access:", event, args, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(exit_on_network_access)
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
import baseline

model = baseline.load_yolo("n", pathlib.Path.cwd(), pathlib.Path({str(yolo_path)!r}))
assert model, "Ultralytics is not installed; it is part of the dev extra"
(result,) = model.predict(np.load("bgr.npy"), conf=0.3, iou=0.3, verbose=False)
boxes, names = result.obb.numpy(), list(result.names.values())
np.savez("boxes", corners=boxes.xyxyxyxy, scores=boxes.conf, labels=boxes.cls, names=names)
"""
    np.save("bgr.npy", make_image(SIZE)[..., ::-1])
    result = run_python("-c", script)
    assert result.status == 0, result.err
    with np.load("boxes.npz") as boxes:
        names = boxes["names"].tolist()
        detections = Detections(
            boxes["corners"], boxes["scores"], boxes["labels"].astype(int), names
        )
    assert names == detector.class_names
    assert compute_match_fraction(detections, expected) > 0.9  # Ultralytics' NMS uses ProbIoU.


def test_yolo_graph_has_the_metadata_and_operators_that_runtimes_require(
    model, yolo_path, detector
):
    import onnx

    graph = onnx.load(yolo_path)
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert json.loads(metadata["det_type"]) == "YOLO_Ultralytics_obb"
    assert json.loads(metadata["class_names"])["1"] == detector.class_names[1]
    config = yaml.safe_load(yolo_path.with_suffix(".yaml").read_text())
    assert (config["type"], config["classes"]) == ("yolov8_obb", detector.class_names)
    location_count = 41 * 33 + 21 * 17 + 11 * 9  # on the three levels of a 321 x 257 canvas
    has_second_stage = read_model(model).description["head"]["roi_fields"] > 0
    box_count = math.ceil(location_count / 8) if has_second_stage else location_count
    assert graph.graph.output[0].type.tensor_type.shape.dim[2].dim_value == box_count
    assert config["max_det"] >= location_count > 300  # X-AnyLabeling's default is 300.
    assert (yolo_path.parent / config["model_path"]).samefile(yolo_path)
    values = onnx.shape_inference.infer_shapes(graph, strict_mode=True).graph.value_info
    types = [value.type.tensor_type for value in values]
    assert all(side.dim_value for tensor_type in types for side in tensor_type.shape.dim)
    assert onnx.TensorProto.BOOL not in {tensor_type.elem_type for tensor_type in types}
    assert not {"TopK", "NonZero"} & {node.op_type for node in graph.graph.node}
    assert sys.prefix.encode() not in yolo_path.read_bytes()
    with pytest.raises(InputError, match="not a graph that FRED runs"):
        Detector.load(yolo_path)


@pytest.mark.slow
def test_static_graph_outputs_boxes_in_onnx_runtime(model, detector, expected):
    assert run_fred("export", model, "--size", "320,256", "--output", "m.onnx").status == 0
    session = import_onnxruntime().InferenceSession("m.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["class_names"], metadata["nms_threshold"]) == (detector.class_names, 0.3)
    image = make_image(SIZE).transpose(2, 0, 1)[None].astype(np.float32)
    corners, scores, labels = session.run(None, {"image": image})
    actual = apply_opencv_nms([cv2.minAreaRect(box) for box in corners], scores, labels)
    assert compute_match_fraction(actual, expected) == 1
    assert session.run(None, {"image": np.full_like(image, 120)})[0].shape == (0, 4, 2)
