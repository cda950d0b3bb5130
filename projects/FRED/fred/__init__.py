"""FRED: a fully rotation-equivariant oriented object detector."""

import importlib
from typing import Any

# Imported on first use, so that `fred --help` does not wait for PyTorch.
_MODULES = {
    "Detector": "fred.inference.detector",
    "Detections": "fred.structures.detections",
    "InputError": "fred.utils.errors",
    "add_fred_config": "fred.config.yacs_adapter",
    "detect_files": "fred.pipelines.detect",
    "evaluate": "fred.pipelines.evaluate",
    "estimate_counts": "fred.pipelines.audit.estimation",
    "sample_windows": "fred.pipelines.audit.sampling",
    "train": "fred.pipelines.train",
    "register_dataset": "fred.data.catalog",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fred' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
