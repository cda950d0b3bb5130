"""Speed and accuracy in each runtime, from a tile's pixels to its boxes, on one thread."""

import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator, Sized
from functools import partial

import cv2
import numpy as np
import onnx
import torch
from baseline import DETECTION_OPTIONS, export_yolo, load_yolo
from baseline_graph import MIN_SCORE, TILE_SIZE, load_graph
from direct_port import DirectPort
from timing import Setup, measure_seconds, print_row

from fred import Detector
from fred.evaluation.average_precision import score_detections
from fred.evaluation.rotation import count_matches
from fred.evaluation.runner import detect_in_samples
from fred.export.quantization import quantize_file, quantize_graph, read_calibration_tiles
from fred.imagery.images import open_scene
from fred.inference.backends.sessions import has_openvino_bf16
from fred.inference.model_paths import BUNDLED_MODEL_PATH
from fred.labels.dataset import read_dataset
from fred.modeling.devices import PRECISIONS, get_fastest_dtype, use_precision

MIN_CROWDED_OBJECTS = 200
CPU = torch.device("cpu")
NamedDetector = tuple[str, Callable[[np.ndarray], Sized]]


def _list_runtimes(setup: Setup) -> list[tuple[str, str]]:
    """Return each (runtime, precision) that this machine supports and `setup` selects."""
    pairs = [("torch", "fp32"), ("onnxruntime", "fp32"), ("onnxruntime", "int8")]
    if get_fastest_dtype(CPU) == torch.bfloat16:
        pairs.append(("torch", "bf16"))
    if importlib.util.find_spec("openvino"):
        pairs += [("openvino", "fp32"), ("openvino", "int8")]
        pairs += [("openvino", "bf16")] * has_openvino_bf16()
    return [pair for pair in pairs if not setup.runtimes or pair[0] in setup.runtimes]


def _read_tiles(setup: Setup) -> dict[str, list[np.ndarray]]:
    """Return real tiles, grouped by their number of labeled objects."""
    forest = open_scene(setup.data / "geotiff/OSBS_029.tif").read().values
    padding = [(0, TILE_SIZE - side) for side in forest.shape[:2]]
    groups = {
        "empty": [np.pad(forest, [*padding, (0, 0)], "reflect")],
        "typical": [],
        "crowded": [],
    }
    for sample in read_dataset(setup.work_directory / "tiles").samples:
        group = "crowded" if len(sample.classes) >= MIN_CROWDED_OBJECTS else "typical"
        groups[group].append(open_scene(sample.image).read().values)
    return groups


def _load_fred(setup: Setup, runtime: str, precision: str) -> Detector:
    path = setup.work_directory / "int8.onnx" if precision == "int8" else BUNDLED_MODEL_PATH
    if not path.exists():
        tiles = read_calibration_tiles(setup.data / "dota-tiles/train/images", Detector.load().info)
        onnx.save(quantize_graph(onnx.load(BUNDLED_MODEL_PATH.with_suffix(".onnx")), tiles), path)
    return Detector.load(path, "cpu", precision, runtime, threads=1)


def _load_baselines(setup: Setup, tiles: list[np.ndarray]) -> Iterator[NamedDetector]:
    if not (baseline := load_yolo("n", setup.work_directory, setup.baseline)):
        return
    graphs = {"int8": setup.work_directory / "baseline-int8.onnx"}
    exported = export_yolo(baseline, setup.work_directory)
    feeds = ({"images": cv2.dnn.blobFromImage(tile, 1 / 255)} for tile in tiles[::4])
    # As in FRED, the last steps stay in fp32: boxes and scores share one tensor there.
    nodes = onnx.load(exported).graph.node
    quantized_nodes = [
        n.name for n in nodes if not n.name.startswith("/model.23/") or "cv" in n.name
    ]
    quantize_file(exported, graphs["int8"], feeds, quantized_nodes)

    def detect_in_pytorch(dtype: torch.dtype, tile: np.ndarray) -> Sized:
        with use_precision(CPU, dtype):
            return baseline.predict(tile[..., ::-1], conf=MIN_SCORE, **DETECTION_OPTIONS)[0].obb

    for runtime, precision in _list_runtimes(setup):
        name = f"YOLO26n-OBB, {runtime}, {precision}"
        if runtime == "torch":
            yield name, partial(detect_in_pytorch, PRECISIONS[precision])
        else:
            yield name, load_graph(graphs.get(precision, exported), runtime, precision)


def benchmark_detection(setup: Setup, repeats: int = 3) -> None:
    """Print the CPU time of each detector. Their calls are interleaved on each tile."""
    groups = _read_tiles(setup)
    tiles = [tile for group in groups.values() for tile in group]
    group_names = np.repeat(list(groups), [len(group) for group in groups.values()])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    detectors: list[NamedDetector] = [
        (
            f"The bundled model, {', '.join(runtime_and_precision)}",
            partial(_load_fred(setup, *runtime_and_precision), score=MIN_SCORE, scales=[1]),
        )
        for runtime_and_precision in _list_runtimes(setup)
    ]
    if setup.r50:
        detectors.append(
            ("FRED R50", partial(Detector.load(setup.r50, "cpu"), score=MIN_SCORE, scales=[1]))
        )
    with warnings.catch_warnings(action="ignore"):
        detectors += _load_baselines(setup, tiles)
    times, boxes = np.zeros((2, len(detectors), len(tiles), repeats))
    for _, detect in detectors:
        detect(tiles[0])
    for tile, repeat, index in np.ndindex(len(tiles), repeats, len(detectors)):
        start = time.process_time()
        boxes[index, tile, repeat] = len(detectors[index][1](tiles[tile]))
        times[index, tile, repeat] = 1000 * (time.process_time() - start)
    for (name, _), tile_times, count in zip(detectors, np.median(times, 2), boxes, strict=True):
        masks = {group: group_names == group for group in groups}
        cells = (
            f"{group} {tile_times[mask].mean():.0f} ms ({count[mask].mean():.0f} boxes)"
            for group, mask in masks.items()
        )
        print_row(name, ", ".join(cells))
    if setup.r50:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            port = partial(DirectPort().eval(), torch.randn(1, 3, TILE_SIZE + 1, TILE_SIZE + 1))
            seconds = measure_seconds(port, repeats, 1)
        print_row("Direct port, R50, network only", f"{1000 * seconds:.0f} ms")
    torch.set_num_threads(threads)


def benchmark_precision(setup: Setup) -> None:
    """Print the bundled model's AP and 90-degree equivariance in each runtime and precision."""
    val_tiles, scenes = (
        read_dataset(setup.data / name) for name in ("dota-tiles/val", "dota-scenes")
    )
    for runtime_and_precision in _list_runtimes(setup):
        detector = _load_fred(setup, *runtime_and_precision)
        means = score_detections(
            *detect_in_samples(detector, val_tiles.samples), val_tiles.class_names, "area"
        ).means
        original, rotated = (
            detect_in_samples(detector, scenes.samples, d, tile_size=512)[1] for d in (0, 90)
        )
        counts = [
            count_matches(original[s.name], rotated[s.name], s.size, 90, max_distance=0.5)
            for s in scenes.samples
        ]
        matched, total = np.sum(counts, 0)
        print_row(
            ", ".join(runtime_and_precision),
            f"AP50 {means['AP50']:.2f}, AP75 {means['AP75']:.2f}; {matched} of {total} boxes match",
        )
