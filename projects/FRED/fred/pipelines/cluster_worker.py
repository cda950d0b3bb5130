"""The part of a cluster job that runs on each Dask worker."""

import copy
import functools
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from distributed import Worker, WorkerPlugin, get_worker

from fred.inference.backends.factory import Backend
from fred.inference.detector import Detector
from fred.inference.tiled_inference import TileCache, detect_in_tiles
from fred.inference.tiles import Tile
from fred.outputs.formats import SCENE_FORMATS
from fred.structures.detections import Detections
from fred.structures.source_info import SourceInfo
from fred.utils.errors import InputError

from .inputs import SceneSource
from .scene_processing import SceneOutcome, SceneProcessor, SceneTask, SplitRequest, open_sources

_load_lock = threading.Lock()


class WorkerMismatchError(Exception):
    """A worker cannot run the job's model as the other workers do."""


@dataclass(frozen=True)
class ModelFiles:
    """A model, and the arguments with which to load it."""

    files: tuple[tuple[str, bytes], ...] = field(repr=False)  # names and contents; the model first
    device: str
    precision: str
    runtime: str


class _LockedBackend:
    """Runs one call at a time, so that a worker's threads share a model and overlap their reads."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __call__(self, tiles: Sequence[np.ndarray], score: float) -> list[Detections]:
        with self._lock:
            return self._backend(tiles, score)


@functools.lru_cache(maxsize=1)
def load_detector(model: ModelFiles, thread_count: int) -> Detector:
    with tempfile.TemporaryDirectory() as directory:
        for name, data in model.files:
            Path(directory, name).write_bytes(data)
        path = Path(directory, model.files[0][0])
        try:
            detector = Detector.load(
                path, model.device, model.precision, model.runtime, thread_count
            )
        except InputError as error:
            raise WorkerMismatchError(str(error).replace(str(path), path.name)) from None
    return Detector(cast(Backend, _LockedBackend(detector.backend)))


class JobPlugin(WorkerPlugin):
    """The data of one job. The scheduler sends it once to each worker, also to later ones."""

    def __init__(
        self, model: ModelFiles, options: dict[str, Any], processor: SceneProcessor | None
    ):
        self.model, self.options, self.processor = model, options, processor

    def setup(self, worker: Worker) -> None:
        self._thread_count = worker.state.nthreads
        self._detector: Detector | None = None
        self._thread_state = threading.local()

    def get_detector(self) -> Detector:
        with _load_lock:
            if self._detector is None:
                self._detector = load_detector(self.model, self._thread_count)
        precision = self._detector.backend.precision
        if self.processor and precision != self.processor.settings.precision:
            raise WorkerMismatchError(
                f"workers default to both {precision} and {self.processor.settings.precision}, "
                "which give different boxes; pass --precision fp32"
            )
        return self._detector

    def get_thread_state(self) -> dict[str, Any]:
        """Return this thread's options and open scene. GEOS geometries are not thread-safe."""
        state = vars(self._thread_state)
        if not state:
            state["options"], state["processor"] = copy.deepcopy((self.options, self.processor))
        return state


def _get_plugin(name: str) -> JobPlugin:
    return cast(JobPlugin, get_worker().plugins[name])


def call_with_detector(items: Sequence[Any], plugin_name: str, function: Callable[..., Any]) -> Any:
    """Return `function(detector, item, options)` for each of `items`."""
    plugin = _get_plugin(plugin_name)
    detector, options = plugin.get_detector(), plugin.get_thread_state()["options"]
    return [function(detector, item, options) for item in items]


def detect_scene(
    task: SceneTask, *caches: TileCache, plugin_name: str, max_pixels: float = np.inf
) -> tuple[SceneOutcome | SplitRequest | str, dict[str, bytes]]:
    """Return the outcome or the error message of `task`, and the contents of its files by format.

    Args:
        caches: the results of `detect_tiles` for this scene.
    """
    plugin, files = _get_plugin(plugin_name), {}

    @contextmanager
    def open_output(format_name: str, _: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as directory:
            yield (path := Path(directory, f"output{SCENE_FORMATS[format_name].suffix}"))
            files[format_name] = path.read_bytes()

    if task.choice is not None:
        tiles = {tile: result for cache in caches for tile, result in cache.items()}
        task = replace(task, choice=replace(task.choice, cache=task.choice.cache | tiles))
    processor = plugin.get_thread_state()["processor"]
    try:
        outcome = processor.process_scene(
            plugin.get_detector(), task, open_output, None, max_pixels
        )
    except InputError as error:  # Dask would retry an exception, but reads have been retried.
        return str(error), {}
    if isinstance(outcome, SceneOutcome):  # The client does not use these, which are slow to send.
        detections = outcome.record.detections
        outcome.record.detections = replace(detections, points=None, source_info=SourceInfo())
    return outcome, files


def detect_tiles(
    tiles: Sequence[Tile], plugin_name: str, sources: Sequence[SceneSource], cache_key: str
) -> TileCache:
    """Run some tiles of a scene. It stays open, so that its value ranges are computed only once."""
    plugin = _get_plugin(plugin_name)
    detector, state = plugin.get_detector(), plugin.get_thread_state()
    options = state["options"]
    if state.get("scene_key") != (sources, cache_key):
        state["scene"] = open_sources(sources, detector.info, options)
        state["scene_key"] = sources, cache_key
    score = detector.compute_min_score(options.get("score"), options.get("classes"))
    with state["scene"] as scene:  # This closes its files, which the next read reopens.
        results = dict(detect_in_tiles(detector.backend, scene, tiles, score))
    return {tile: (score, results.get(tile)) for tile in tiles}
