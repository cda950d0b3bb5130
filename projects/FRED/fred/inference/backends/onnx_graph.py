"""The backend for exported ONNX graphs. It requires neither PyTorch nor Detectron2."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from fred.inference.canvas import compute_canvas_size, compute_image_origin
from fred.inference.postprocessing import Boxes, Decoding, RawPredictions, postprocess_boxes
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError
from fred.utils.resources import get_thread_count

from .canonical_orientation import detect_in_canonical_orientation
from .sessions import open_session

GRAPH_VERSION = 2
_NETWORK_KEYS = "decoding", "pixel_mean", "pixel_std", "equivariant"  # in the graph's metadata


class GraphBackend:
    """Runs a graph from `fred export --format onnx` in ONNX Runtime or OpenVINO."""

    batch_size = 1

    def __init__(
        self,
        path: Path,
        device: str = "auto",
        precision: str = "auto",
        runtime: str = "auto",
        threads: int | None = None,
    ) -> None:
        self._graph, self.threads = path.read_bytes(), threads or get_thread_count()
        try:
            self.session = open_session(self._graph, device, precision, runtime, self.threads)
            self._load_metadata()
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: is damaged: invalid metadata ({error})") from error

    def _load_metadata(self) -> None:
        version = self.session.metadata.get("fred_graph")
        if version is None:
            raise InputError(
                "is not a graph that FRED runs; create one with `fred export MODEL`, "
                "without --size or --format yolo-onnx"
            )
        if version != str(GRAPH_VERSION):
            raise InputError(
                f"has graph version {version}, expected {GRAPH_VERSION}; export it again"
            )
        keys = {*ModelInfo.__dataclass_fields__, *_NETWORK_KEYS}
        metadata = {k: json.loads(v) for k, v in self.session.metadata.items() if k in keys}
        self.info, self.decoding = ModelInfo.from_dict(metadata), Decoding(**metadata["decoding"])
        self.stride, self.nms_threshold = self.decoding.strides[-1], self.decoding.nms_threshold
        self.runtime, self.device = self.session.runtime, self.session.device
        self.precision = self.session.precision
        self._statistics = list(zip(metadata["pixel_mean"], metadata["pixel_std"], strict=True))
        self._canonicalize = self.precision != "fp32" and metadata["equivariant"]

    def prepare_worker(self) -> None:
        # A forked process lacks the parent session's threads, so it can neither run nor close it.
        # A single-threaded session runs in the calling thread, in both runtimes.
        self._parent_session, self.threads = self.session, 1
        self.session = open_session(self._graph, self.device, self.precision, self.runtime, 1)

    def __call__(self, tiles: Sequence[np.ndarray], score: float) -> list[Detections]:
        def detect_batch(batch: Sequence[np.ndarray]) -> list[Boxes]:
            return [self._detect_tile(tile, score) for tile in batch]

        return detect_in_canonical_orientation(detect_batch, tiles, self.info, self._canonicalize)

    def _detect_tile(self, tile: np.ndarray, score: float) -> Boxes:
        min_score = np.array(self.decoding.get_min_score(score), np.float32)
        outputs = self.session.run({"canvas": self.build_canvas(tile), "least": min_score})
        return postprocess_boxes(RawPredictions(*outputs), [tile.shape[:2]], score, self.decoding)[
            0
        ]

    def build_canvas(self, tile: np.ndarray) -> np.ndarray:
        """Convert an (H, W, C) tile to the (1, C, H', W') input, as `FRED.preprocess` does."""
        height, width, channels = tile.shape
        if channels != len(self._statistics):
            raise ValueError(f"tile has {channels} channels, expected {len(self._statistics)}")
        size = compute_canvas_size((height, width), self.stride)
        left, top = map(math.floor, compute_image_origin((height, width), size))
        # Centering an even side on an odd canvas needs a shift of half a pixel, which is done by
        # averaging neighboring pixels.
        window = np.ones((2 - height % 2, 2 - width % 2), np.float32)
        anchor = window.shape[1] - 1, window.shape[0] - 1
        canvas, centered = np.empty((1, channels, *size), np.float32), np.zeros(size, np.float32)
        image_region = centered[top : top + height, left : left + width]
        # GDAL's pixels are stored band by band, so they need no copy.
        planes = cv2.split(tile) if tile.flags.c_contiguous else tile.transpose(2, 0, 1)
        for plane, output, (mean, std) in zip(planes, canvas[0], self._statistics, strict=True):
            np.subtract(plane, np.float32(mean), out=image_region)
            kernel = window / (window.size * std)
            cv2.filter2D(centered, -1, kernel, output, anchor, borderType=cv2.BORDER_CONSTANT)
        return canvas
