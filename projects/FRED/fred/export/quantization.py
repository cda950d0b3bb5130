"""Quantization of an exported graph's convolutions to int8."""

import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from fred.imagery.images import open_scene
from fred.imagery.listing import IMAGE_SUFFIXES, list_files
from fred.imagery.resolution import compute_working_size
from fred.imagery.windows import Window
from fred.inference.backends.onnx_graph import GraphBackend
from fred.inference.backends.sessions import import_onnxruntime
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError
from fred.utils.resources import get_thread_count

_CALIBRATION_COUNT, _CROP_SIZE = 16, 512
_INT8_OP_TYPES = "Conv", "Add", "MaxPool", "Relu"


def read_calibration_tiles(directory: Path, info: ModelInfo) -> list[np.ndarray]:
    """Read center crops of some images in `directory`, preprocessed as `info` specifies."""
    paths = list_files(directory, IMAGE_SUFFIXES) if directory.is_dir() else []
    if not paths:
        raise InputError(f"{directory}: is not a directory of images")
    tiles = []
    for path in paths[:: -(-len(paths) // _CALIBRATION_COUNT)]:
        with open_scene(path, info.scaling) as scene:
            size = compute_working_size(scene.size, scene.gsd, scene.aspect, info.gsd, info.scale)
            left, top = ((side - _CROP_SIZE) // 2 for side in size)
            window = Window(left, top, left + _CROP_SIZE, top + _CROP_SIZE).clip_to_size(size)
            tiles.append(scene.read(window, size).values)
    return tiles


def quantize_file(
    source: Path, target: Path, feeds: Iterable[dict[str, np.ndarray]], nodes: Sequence[str] = ()
) -> None:
    """Quantize the named nodes of any graph, or else all nodes, calibrating on `feeds`."""
    import_onnxruntime()
    from onnxruntime.quantization import QuantType, quantize_static

    remaining: Iterator[dict[str, np.ndarray]] = iter(feeds)
    logging.disable(logging.WARNING)  # ONNX Runtime advises pre-processing, which has been done.
    try:
        quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(remaining, None)),
            nodes_to_quantize=list(nodes),
            per_channel=True,
            reduce_range=True,  # Filters of the full 8 bits overflow on processors without VNNI.
            activation_type=QuantType.QUInt8,
        )
    finally:
        logging.disable(logging.NOTSET)


def quantize_graph(graph: onnx.ModelProto, tiles: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Quantize a `build_dynamic_graph` result to int8 up to its last convolutions."""
    ort = import_onnxruntime()
    with tempfile.TemporaryDirectory() as directory:
        expanded, quantized = Path(directory, "expanded.onnx"), Path(directory, "quantized.onnx")
        # With these options, opening the graph expands its filters and saves the result.
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(expanded)
        options.intra_op_num_threads = get_thread_count()
        ort.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        nodes, needed = onnx.load(expanded).graph.node, set[str]()
        for node in reversed(nodes):
            if node.op_type == "Conv" or needed.intersection(node.output):
                needed |= {*node.input, *node.output}
        names = [n.name for n in nodes if n.op_type in _INT8_OP_TYPES and n.output[0] in needed]
        backend, min_score = GraphBackend(expanded, "cpu", "fp32"), np.array(1, np.float32)
        feeds = ({"canvas": backend.build_canvas(tile), "least": min_score} for tile in tiles)
        quantize_file(expanded, quantized, feeds, names)
        result = onnx.load(quantized)
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    del metadata["source"]  # An int8 graph must never be substituted for its model file.
    onnx.helper.set_model_props(result, metadata | {"precision": json.dumps("int8")})
    return result
