"""The least code that runs an exported YOLO26-OBB on a tile, or on all tiles of a raster.

Ultralytics has no command for large rasters. This one neither merges the tiles' boxes nor
georeferences them, which favors it.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from fred.geometry import boxes_to_corners
from fred.inference.backends.sessions import import_onnxruntime, import_openvino
from fred.machine import reuse_freed_memory
from fred.utils.resources import get_thread_count

MIN_SCORE, TILE_SIZE, TILE_OVERLAP = 0.25, 1024, 200


def load_graph(
    path: Path, runtime: str, precision: str, threads: int = 1
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an (H, W, 3) tile to (N, 4, 2) corners. The graph needs no NMS."""
    if runtime == "onnxruntime":
        ort = import_onnxruntime()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        network = partial(ort.InferenceSession(path, options).run, None)
    else:
        hint = "bf16" if precision == "bf16" else "f32"
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": hint}
        compiled = import_openvino().Core().compile_model(path, "CPU", settings)
        network = partial(compiled, share_inputs=True)

    def detect(tile: np.ndarray) -> np.ndarray:
        rows = network({"images": cv2.dnn.blobFromImage(tile, 1 / 255)})[0][0]
        rows = rows[rows[:, 4] > MIN_SCORE]  # x, y, width, height, score, class, angle
        return boxes_to_corners(np.column_stack([rows[:, :4], -np.degrees(rows[:, 6])]))

    return detect


def _list_starts(side: int) -> list[int]:
    return [*range(0, side - TILE_SIZE, TILE_SIZE - TILE_OVERLAP), side - TILE_SIZE]


if __name__ == "__main__":
    import rasterio  # The GPU benchmarks import this module on hosts without it.

    parser = argparse.ArgumentParser(description=__doc__)
    for name in "graph", "raster", "output":
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    reuse_freed_memory()
    detect, parts = load_graph(args.graph, "onnxruntime", "fp32", get_thread_count()), []
    with rasterio.open(args.raster) as file:
        for top, left in itertools.product(*map(_list_starts, file.shape)):
            bands = file.read(window=((top, top + TILE_SIZE), (left, left + TILE_SIZE)))
            parts.append(detect(cv2.merge(list(bands))) + (left, top))
    np.savetxt(args.output, np.concatenate(parts).reshape(-1, 8), "%.1f")
