"""The model and options that a command's detections depend on."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fred.imagery.vector_layers import PolygonLayer


def _hash_layer(layer: PolygonLayer) -> str:
    shapes = b"".join(shape.wkb for shape in layer.shapes)
    return f"{layer.crs} {hashlib.sha256(shapes).hexdigest()}"


def _hash_layer_with_fields(layer: PolygonLayer) -> str:
    return f"{_hash_layer(layer)} {[(name, v.tolist()) for name, v in layer.fields.items()]}"


def compute_zones_key(layer: PolygonLayer | None) -> str | None:
    """Return a short hash of the CRS, the shapes and the attributes of `layer`."""
    if layer is None:
        return None
    state = _hash_layer_with_fields(layer), layer.dtypes, layer.feature_ids
    return hashlib.sha256(repr(state).encode()).hexdigest()[:24]


@dataclass
class Settings:
    """Everything except the input that determines a scene's detections."""

    model_hash: str
    precision: str
    options: dict[str, Any]  # for `Detector.__call__`

    @property
    def aoi(self) -> PolygonLayer | None:
        return self.options.get("aoi")

    @functools.cached_property
    def _json(self) -> str:
        # A scale that is chosen by probing depends on the input, so it is in the cache key.
        options = self.options | {"scales": self.options.get("scales") or [1.0]}
        values = [self.model_hash, self.precision, options]
        return json.dumps(values, sort_keys=True, default=_hash_layer)

    def compute_cache_key(self, input_key: str, scale: float = 1.0) -> str:
        """Hash the settings with an input's cache key. Stored records depend on this format.

        Args:
            scale: the scale that was chosen by probing.
        """
        input_key += "" if scale == 1 else f" {scale}"
        return hashlib.sha256(f"{self._json} {input_key}".encode()).hexdigest()

    def compute_video_cache_key(self, input_key: str, *video_options: Any) -> str:
        """Hash the settings with a video's cache key, and its options, which may be layers."""
        is_probed = self.options.get("scales") is None
        values = [input_key, is_probed, *video_options]
        return self.compute_cache_key(json.dumps(values, default=_hash_layer_with_fields))

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types, by the name of each option."""
        model_hash, precision, options = json.loads(self._json)
        return {"weights": model_hash, "precision": precision, **options}

    def find_differences(self, saved: Mapping[str, Any]) -> list[str]:
        """Return the command-line options that differ from those in `saved`, from `to_dict`."""
        current = self.to_dict()
        names = [name for name in {**current, **saved} if current.get(name) != saved.get(name)]
        return [f"--{name.replace('_', '-')}" for name in names]
