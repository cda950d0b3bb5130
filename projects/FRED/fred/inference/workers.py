"""A process pool for small images, each of which is too small to occupy several cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

from .detector import Detector

_MAX_WORKER_PIXELS = 800**2  # This also bounds the memory of each worker.
_MIN_ITEMS_PER_WORKER = 8  # Fewer would not amortize a worker's startup time.

_worker_state: dict[str, Any] = {}  # the function and items of this worker process


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker(function: Callable[[Any], Any], items: list[Any], detector: Detector) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent stops the pool.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_state.update(function=function, items=items)
    detector.backend.prepare_worker()


def _process_item(index: int) -> Any:
    return _worker_state["function"](_worker_state["items"][index])


def is_worker_process() -> bool:
    return bool(_worker_state)


def map_images[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    get_size: Callable[[Item], tuple[int, int]],
    detector: Detector,
) -> Iterator[Result]:
    """Yield `function(item)` in any order. On a Linux CPU, small images go to forked workers.

    Args:
        detector: the detector that `function` uses. Each worker runs its copy on one thread.
    """
    backend = detector.backend
    can_fork = backend.device == "cpu" and sys.platform == "linux"
    max_workers = backend.threads if can_fork and len(items) >= 2 * _MIN_ITEMS_PER_WORKER else 1
    small_items = []
    for item in items:
        width, height = get_size(item) if max_workers > 1 else (0, 0)
        if 0 < width * height <= _MAX_WORKER_PIXELS:
            small_items.append(item)
        else:
            yield function(item)
    worker_count = min(max_workers, len(small_items) // _MIN_ITEMS_PER_WORKER)
    if worker_count < 2:
        yield from map(function, small_items)
        return
    context, initargs = multiprocessing.get_context("fork"), (function, small_items, detector)
    pool = ProcessPoolExecutor(worker_count, context, _start_worker, initargs)
    try:
        yield from pool.map(_process_item, range(len(small_items)))
    except BrokenProcessPool as error:
        raise OSError("a worker process was killed; it may have run out of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)
