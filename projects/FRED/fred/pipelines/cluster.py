"""Runs scenes on a Dask cluster. Dask schedules and retries the tasks, and the client saves."""

import itertools
import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from distributed import Client, Future, KilledWorker, as_completed
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from fred.imagery.sources import BandFiles
from fred.inference.model_paths import find_exported_graph
from fred.utils.errors import InputError
from fred.utils.redaction import redact_secrets

from .cluster_worker import (
    JobPlugin,
    ModelFiles,
    WorkerMismatchError,
    call_with_detector,
    detect_scene,
    detect_tiles,
)
from .inputs import Input, SceneSource
from .scene_processing import Progress, SceneOutcome, SceneProcessor, SceneTask, SplitRequest

logger = logging.getLogger(__name__)

_RETRIES = 2  # after an unexpected exception. Dask's `allowed-failures` applies to killed workers.
_TASK_PIXELS = 16 << 20  # A scene with more than twice as many is split into tasks of at most this.
_TILE_TASKS_PER_THREAD = 16
# These bound the scenes that are submitted but not saved, and so the memory of every process.
_MIN_PENDING_SCENES, _PENDING_SCENES_PER_THREAD = 256, 4
_BATCH_SIZE = 64  # the scenes that are submitted or fetched in one message
_KILLED_MESSAGE = "each worker that ran it died; the workers' logs show whether memory ran out"

type TaskResult = tuple[SceneTask, SceneOutcome | str, dict[str, bytes]]


def connect_client(address: str) -> Client:
    """Connect to a scheduler. `address` may also be the path of Dask's scheduler file."""
    is_file = address.endswith(".json")
    if is_file and not Path(address).is_file():
        raise InputError(f"{address}: no such scheduler file")
    try:
        return Client(**{"scheduler_file" if is_file else "address": address}, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"--scheduler {address}: cannot connect ({error})") from error


def _make_absolute(source: SceneSource) -> Any:
    if isinstance(source, BandFiles):
        return BandFiles(tuple(map(_make_absolute, source.files)))
    return source.absolute() if isinstance(source, Path) else source


def _make_input_absolute(item: Input) -> Input:
    """Return `item` for a worker, which has another working directory."""
    merged_sources = list(map(_make_absolute, item.merged_sources))
    return item._replace(source=_make_absolute(item.source), merged_sources=merged_sources)


def _split_into_batches(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Batch the `items` of short calls, unless that would leave workers idle."""
    return list(itertools.batched(items, min(len(items) // _BATCH_SIZE + 1, _BATCH_SIZE)))


class Cluster:
    """A context in which the workers of `client` have a model and a job's options."""

    def __init__(
        self, client: Client, weights: Path, options: dict[str, Any], *load_arguments: str
    ) -> None:
        """`load_arguments` are the device, the precision and the runtime."""
        if not weights.is_file():
            raise InputError(f"{weights}: no such model file")
        paths = dict.fromkeys(filter(None, (weights, find_exported_graph(weights))))
        files = tuple((path.name, path.read_bytes()) for path in paths)
        self._client, self._name = client, f"fred-{uuid.uuid4().hex}"
        self._plugin = JobPlugin(ModelFiles(files, *load_arguments), options, None)

    def __enter__(self) -> Self:
        if not self._count_threads():
            logger.info("Waiting for a worker to join the cluster")
        self._client.register_plugin(self._plugin, self._name)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.unregister_worker_plugin(self._name)
        if isinstance(error, CancelledError | CommClosedError | ClosedClientError):
            message = "the scheduler stopped or canceled the job; run again with --resume"
            raise OSError(message) from error

    def _count_threads(self) -> int:
        return sum(self._client.nthreads().values())

    def _submit_calls(self, function: Callable[..., Any], batches: Sequence[Any]) -> list[Future]:
        options: dict[str, Any] = dict(plugin_name=self._name, function=function, pure=False)
        return self._client.map(call_with_detector, batches, **options)

    def call(self, function: Callable[..., Any], item: Any) -> Any:
        """Return `function(detector, item, options)` from any worker, or raise its exception."""
        [future] = self._submit_calls(function, [[item]])
        try:
            return future.result()[0]
        except WorkerMismatchError as error:
            raise InputError(f"on a worker: {error}") from None

    def map_calls(self, function: Callable[..., Any], items: Sequence[Any]) -> Iterator[Any]:
        """Implement `MapCalls`."""
        batches = _split_into_batches(items)
        for future, batch in zip(self._submit_calls(function, batches), batches, strict=True):
            yield from [None] * len(batch) if _get_error(future) else future.result()

    def run_scenes(
        self, processor: SceneProcessor, tasks: Iterator[SceneTask], progress: Progress
    ) -> Iterator[TaskResult]:
        """Yield each task, in any order, with its outcome or error message and its files."""
        self._plugin.processor = processor
        self._client.register_plugin(self._plugin, self._name)
        suspects = []
        for result in self._run_tasks(tasks, progress):
            if result[1] == _KILLED_MESSAGE:
                suspects.append(result[0])
            else:
                yield result
        # Dask fails every task that a crashing worker held, so each of those is run alone.
        for task in suspects:
            if len(suspects) == 1:
                yield task, _KILLED_MESSAGE, {}
            else:
                yield from self._run_tasks(iter([task]), progress)

    def _run_tasks(self, tasks: Iterator[SceneTask], progress: Progress) -> Iterator[TaskResult]:
        completed = as_completed(loop=self._client.loop)
        pending: dict[Future, SceneTask] = {}
        # For each task of a split scene: a counter of the scene's finished tasks, and their total.
        tile_futures: dict[Future, tuple[Iterator[int], int]] = {}
        has_tasks, capacity = True, _MIN_PENDING_SCENES
        while True:
            while has_tasks and len(pending) + _BATCH_SIZE <= capacity:
                batch = list(itertools.islice(tasks, _BATCH_SIZE))
                has_tasks = len(batch) == _BATCH_SIZE
                futures = self._submit_scenes(batch)
                pending.update(zip(futures, batch, strict=True))
                completed.update(futures)
                capacity = _MIN_PENDING_SCENES + _PENDING_SCENES_PER_THREAD * self._count_threads()
            if not pending:
                return
            futures = completed.next_batch()
            for counter, total in [tile_futures.pop(f) for f in futures if f in tile_futures]:
                progress(next(counter), total)
            for future, (outcome, files) in self._gather([f for f in futures if f in pending]):
                task = pending.pop(future)
                if isinstance(outcome, SplitRequest):
                    future, parts = self._submit_tiles(task, outcome)
                    pending[future] = task
                    tile_futures.update(dict.fromkeys(parts, (itertools.count(1), len(parts))))
                    completed.update([future, *parts])
                else:
                    yield task, outcome, files

    def _submit_scenes(self, tasks: Sequence[SceneTask]) -> list[Future]:
        return self._client.map(
            detect_scene,
            [replace(task, item=_make_input_absolute(task.item)) for task in tasks],
            plugin_name=self._name,
            max_pixels=2 * _TASK_PIXELS,
            pure=False,
            retries=_RETRIES,
        )

    def _submit_tiles(self, task: SceneTask, request: SplitRequest) -> tuple[Future, list[Future]]:
        """Return the future of a split scene, and the futures of the tiles that it depends on."""
        item, key = _make_input_absolute(task.item), request.cache_key
        # With several tasks for each thread, few workers are idle while the last tasks run.
        task_count = _TILE_TASKS_PER_THREAD * max(self._count_threads(), 1)
        max_size = _TASK_PIXELS / math.prod(request.tiles[0].window.size)
        size = math.ceil(min(len(request.tiles) / task_count, max_size))
        # The priority finishes this scene before others start, which frees its tiles' results.
        options: dict[str, Any] = dict(pure=False, retries=_RETRIES, priority=1)
        options["plugin_name"] = self._name
        batches = list(itertools.batched(request.tiles, size))
        parts = self._client.map(
            detect_tiles, batches, sources=item.sources, cache_key=key, **options
        )
        task = replace(task, item=item, choice=request.choice, split_key=key)
        return self._client.submit(detect_scene, task, *parts, **options), parts

    def _gather(self, futures: Sequence[Future]) -> Iterator[tuple[Future, Any]]:
        """Yield each finished future with its result, or with its error in that form."""
        for batch in itertools.batched(futures, _BATCH_SIZE):
            results = self._client.gather(dict(enumerate(batch)), errors="skip")
            for index, future in enumerate(batch):
                yield future, results[index] or (_get_error(future), {})


def _get_error(future: Future) -> str | None:
    """Wait for `future`, and return its error message. Raise an error that ends the job."""
    if future.cancelled():
        raise CancelledError
    error = future.exception()
    if isinstance(error, WorkerMismatchError):
        raise InputError(f"on a worker: {error}")
    if isinstance(error, KilledWorker):
        return _KILLED_MESSAGE
    if error is None or isinstance(error, InputError):
        return None if error is None else str(error)
    return redact_secrets(f"failed on the cluster ({type(error).__name__}: {error})")
