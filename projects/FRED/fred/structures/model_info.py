"""`ModelInfo`, the metadata that is stored with a model's weights."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from .pixel_scaling import PixelScaling


@dataclass(frozen=True)
class ModelInfo:
    """The classes, preprocessing and thresholds that inference with a model requires."""

    class_names: list[str]
    scaling: PixelScaling = PixelScaling()
    tile_size: int = 1024
    tile_overlap: int = 200
    gsd: tuple[float, float] | None = None  # the training range, in meters per pixel
    round_classes: tuple[str, ...] = ()  # classes labeled with axis-aligned squares
    trained_on: tuple[str, ...] = field(default=(), repr=False)  # training image fingerprints
    heading_classes: tuple[str, ...] = ()  # classes with a predicted heading
    scale: float = 1.0  # the resampling factor, in training and in inference
    thresholds: dict[str, float] = field(default_factory=dict)  # minimum score by class name
    tuned_on: tuple[str, ...] = field(default=(), repr=False)  # images that tuned `thresholds`

    @classmethod
    def from_dict(cls, metadata: dict[str, Any]) -> "ModelInfo":
        """Invert `asdict`, also after JSON has converted its tuples to lists."""
        names = {entry.name for entry in fields(cls)} & metadata.keys()
        values = {name: metadata[name] for name in names}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        values["class_names"] = list(values["class_names"])
        values["scaling"] = PixelScaling(**metadata["scaling"])
        return cls(**values)

    @property
    def round_ids(self) -> list[int]:
        return [self.class_names.index(name) for name in self.round_classes]

    def merge_training_fingerprints(self, other: "ModelInfo") -> "ModelInfo":
        return replace(self, trained_on=tuple(sorted({*self.trained_on, *other.trained_on})))
