"""ONNX export: a graph of any input size for FRED, and fixed-size graphs for other programs."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import torch
import yaml
from torch import Tensor

from fred.geometry import corners_to_boxes
from fred.inference.backends.onnx_graph import GRAPH_VERSION
from fred.inference.postprocessing import square_round_objects
from fred.layers import fold_filters
from fred.modeling import FRED
from fred.structures.detections import DEFAULT_SCORE
from fred.structures.model_info import ModelInfo

from .lowering import lower_graph
from .tracing import trace_graph

# The fields of `RawPredictions`, under their names in exported graphs.
_OUTPUT_NAMES = "scores", "points", "corners", "fronts", "duplicates", "images"
_MIN_FP16_SIZE = 10_000  # elements in a tensor
# X-AnyLabeling keeps 300 boxes by default. This is the maximum that it passes to NMS.
_MAX_DETECTIONS = 30_000


def _set_metadata(
    graph: onnx.ModelProto, metadata: dict[str, Any], **verbatim: str
) -> onnx.ModelProto:
    onnx.helper.set_model_props(graph, {k: json.dumps(v) for k, v in metadata.items()} | verbatim)
    graph.producer_name, graph.producer_version = "fred", ""
    return graph


def _compress_weights(model: onnx.ModelProto) -> None:
    """Store large tensors in fp16 where that is lossless, as for a model file saved in fp16."""
    for tensor in model.graph.initializer:
        values, name = onnx.numpy_helper.to_array(tensor), tensor.name
        is_large = values.dtype == np.float32 and values.size >= _MIN_FP16_SIZE
        if is_large and np.array_equal(values, fp16_values := values.astype(np.float16)):
            tensor.CopyFrom(onnx.numpy_helper.from_array(fp16_values, f"{name}.fp16"))
            cast = onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)


def build_dynamic_graph(model: FRED, info: ModelInfo, source: str = "") -> onnx.ModelProto:
    """Build the graph for `Detector.load`, which maps a canvas of any size to `RawPredictions`.

    Filters are stored as basis coefficients, which keeps the file small. The runtime expands them.

    Args:
        source: the `compute_file_digest` of the model file, for which the graph is substituted.
    """
    stride, dim = model.head.strides[-1], torch.export.Dim
    canvas = torch.zeros(1, len(model.pixel_mean), 3 * stride + 1, 4 * stride + 1)
    sides = {2: stride * dim("rows", min=2) + 1, 3: stride * dim("columns", min=2) + 1}
    inputs = {"canvas": canvas, "least": torch.tensor(0.0)}
    graph = trace_graph(type(model).predict, model, inputs, _OUTPUT_NAMES, [sides, None])
    _compress_weights(graph)
    metadata = {
        "fred_graph": GRAPH_VERSION,
        **asdict(info),
        "decoding": asdict(model.decoding),
        "pixel_mean": model.pixel_mean.flatten().tolist(),
        "pixel_std": model.pixel_std.flatten().tolist(),
        "equivariant": model.head.equivariant,
        "precision": "fp32",
        "source": source,
    }
    return _set_metadata(graph, metadata)


def _predict_boxes(model: FRED, image: Tensor, min_score: float | None) -> tuple[Tensor, Tensor]:
    """Return the (M, 4, 2) corners and (M, classes) scores for a (C, H, W) image, before NMS."""
    batch, origins = model.preprocess([image])
    predictions = model.predict(batch, min_score)
    corners, scores = predictions.corners, predictions.scores
    if model.round_classes:
        eligible = scores[:, model.round_classes].amax(1) >= scores.amax(1)
        corners = square_round_objects(corners, predictions.points, eligible)
    corners = corners - origins
    centers = corners.mean(1)
    margins = torch.minimum(centers, centers.new_tensor(image.shape[:0:-1]) - centers)
    return corners, torch.where(margins.amin(1, keepdim=True) >= 0, scores, 0)


def build_boxes_graph(
    model: FRED, info: ModelInfo, size: tuple[int, int], score: float
) -> onnx.ModelProto:
    """Build a graph from (1, C, H, W) values in [0, 255] to the boxes over `score`, before NMS.

    `size` is the width and height.
    """

    def predict_scored_boxes(model: FRED, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        corners, scores = _predict_boxes(model, image[0], model.decoding.get_min_score(score))
        rows, labels = (scores > score).nonzero().unbind(1)
        return corners[rows], scores[rows, labels], labels

    image = torch.zeros(1, len(model.pixel_mean), *size[::-1])
    outputs = "corners", "scores", "labels"
    graph = trace_graph(predict_scored_boxes, fold_filters(model), {"image": image}, outputs)
    metadata = {**asdict(info), "nms_threshold": model.test_nms_thresh}
    del metadata["trained_on"], metadata["tuned_on"]
    return _set_metadata(graph, metadata)


def build_yolo_graph(model: FRED, info: ModelInfo, size: tuple[int, int]) -> onnx.ModelProto:
    """Build a graph in Ultralytics' OBB layout, from (1, C, H, W) to (1, 4 + classes + 1, M).

    Inputs are in [0, 1], and outputs precede NMS. `size` is the width and height.
    """

    def predict_table(model: FRED, images: Tensor) -> tuple[Tensor]:
        corners, scores = _predict_boxes(model, images[0] * 255, None)
        boxes = corners_to_boxes(corners)
        return (torch.cat([boxes[:, :4], scores, boxes[:, 4:] * (-math.pi / 180)], 1).T[None],)

    images = torch.zeros(1, len(model.pixel_mean), *size[::-1])
    graph = trace_graph(predict_table, fold_filters(model), {"images": images}, ["output0"])
    names = dict(enumerate(info.class_names))
    deepness = {
        "model_type": "Detector",
        "det_type": "YOLO_Ultralytics_obb",
        "class_names": names,
        "det_conf": DEFAULT_SCORE,
        "det_iou_thresh": model.test_nms_thresh,
        "tiles_overlap": round(100 * min(info.tile_overlap / min(size), 1 / 3)),
        "tile_size": max(size),
    }
    if info.gsd:  # Deepness expects centimeters per pixel: the geometric mean of the range.
        deepness["resolution"] = round(100 * math.sqrt(math.prod(info.gsd)) / info.scale, 2)
    ultralytics = {"imgsz": size[::-1], "stride": 1, "batch": 1, "channels": images.shape[1]}
    return _set_metadata(lower_graph(graph), deepness | ultralytics, task="obb", names=repr(names))


def format_labeling_config(model: FRED, info: ModelInfo, file_name: str) -> str:
    """Return the YAML with which X-AnyLabeling loads the YOLO graph `file_name` next to it."""
    name = file_name.removesuffix(".onnx")
    config = {
        "type": "yolov8_obb",
        "name": f"fred-{name}",
        "provider": "FRED",
        "display_name": f"FRED {name}",
        "model_path": file_name,
        "iou_threshold": model.test_nms_thresh,
        "conf_threshold": DEFAULT_SCORE,
        "max_det": _MAX_DETECTIONS,
        "classes": list(info.class_names),
    }
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
