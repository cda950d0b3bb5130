"""Locating model files and their exported graphs."""

import hashlib
from pathlib import Path

from fred.imagery.sources import check_local_path

MODEL_FILE = "model.safetensors"  # in a run directory
BUNDLED_MODEL_PATH = Path(__file__).parents[1] / "bundled" / "dota.safetensors"
STARTER_MODEL_PATH = BUNDLED_MODEL_PATH.with_name("starter.safetensors")
_NAMED_MODELS = {"bundled": BUNDLED_MODEL_PATH, "starter": STARTER_MODEL_PATH}


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_exported_graph(path: Path) -> Path | None:
    """Return the ONNX graph next to a model file, if it was exported from its current content."""
    graph = path.with_suffix(".onnx")
    if not (path.is_file() and graph.is_file()):
        return None
    return graph if compute_file_digest(path).encode() in graph.read_bytes() else None


def resolve_model_path(path: str | Path | None) -> Path:
    """Resolve a model file, a run directory or a bundled model's name to a file path."""
    path = Path(path) if path is not None else BUNDLED_MODEL_PATH
    check_local_path(path)
    if str(path) in _NAMED_MODELS and not path.exists():
        return _NAMED_MODELS[str(path)]
    return path / MODEL_FILE if path.is_dir() else path
