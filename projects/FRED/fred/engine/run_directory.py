"""The files, state and lock of a run directory."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from filelock import FileLock, Timeout

from fred.config.loading import parse_overrides
from fred.config.serialization import read_saved_config
from fred.inference.model_paths import MODEL_FILE
from fred.utils.errors import InputError

CONFIG_FILE = "config.yaml"
BEST_MODEL_FILE = "model_best.safetensors"
LAST_CHECKPOINT = "last_checkpoint"
UNFINISHED_MARKER = ".unfinished"  # exists from a run's first step until its report is written


def has_run(directory: Path) -> bool:
    return any((directory / n).exists() for n in (LAST_CHECKPOINT, MODEL_FILE, BEST_MODEL_FILE))


def is_finished(directory: Path) -> bool:
    return (directory / MODEL_FILE).exists() and not (directory / UNFINISHED_MARKER).exists()


def find_last_checkpoint(directory: Path) -> Path | None:
    pointer = directory / LAST_CHECKPOINT
    return directory / pointer.read_text().strip() if pointer.exists() else None


def read_run_config(directory: Path) -> dict[str, Any]:
    """Read a run's saved config with its `command` node, which FRED 0.1 kept in run.json."""
    saved, path = read_saved_config(directory / CONFIG_FILE), directory / "run.json"
    if not saved["command"]["settings"] and path.exists():
        record = json.loads(path.read_bytes())
        keys = {"data": "data.root", "weights": "train.init_checkpoint"}
        keys |= {"bands": "data.bands", "class_field": "data.class_field"}
        overrides = {key: value for name, key in keys.items() if (value := record["command"][name])}
        overrides |= parse_overrides(record["command"]["overrides"])
        saved["command"] = {"model": record["model"], "settings": overrides}
    return saved


@contextmanager
def open_run_directory(directory: Path) -> Iterator[None]:
    """Lock a directory against other runs, and copy FRED's log to this rank's file in it.

    The operating system releases the lock if the process is killed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    logger, log_path = logging.getLogger("fred"), directory / f"log{comm.get_rank() or ''}.txt"
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / f".lock{comm.get_rank()}", timeout=0))
        except Timeout as error:
            raise InputError(f"{directory}: another run is using this directory") from error
        handler = logging.FileHandler(log_path, encoding="utf-8", errors="backslashreplace")
        logger.addHandler(stack.enter_context(closing(handler)))
        stack.callback(logger.removeHandler, handler)
        yield
