"""`Detections`, the oriented boxes that a detector returns."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fred.geometry import corners_to_boxes, roll_corners_to_heading

from .features import build_layer_shapes, compute_attributes, to_geojson
from .headings import to_directions
from .source_info import FrameInfo, SourceInfo

DEFAULT_SCORE = 0.3  # the score threshold of a class for which the model has none
# These functions do I/O, so they are in higher layers, and are imported on first use.
_PLOT_FUNCTION = "fred.inference.source_info:plot_detections"
_SAVE_FUNCTION = "fred.outputs.saving:save_detections"


@dataclass
class Detections:
    """Oriented boxes in an image's pixels: x then y, the first pixel's center at (0.5, 0.5)."""

    corners: np.ndarray  # (N, 4, 2) clockwise on screen, starting along a long side
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,) indices into class_names
    class_names: list[str]
    points: np.ndarray | None = None  # (N, K, 2) the point sets that the boxes come from

    # Additional (N,) values by name, which every output format includes. "heading" is described at
    # `headings`. "heading_confidence" is the model's probability that this side is the front.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    source_info: SourceInfo = field(default=SourceInfo(), repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        return replace(
            self,
            corners=self.corners[index],
            scores=self.scores[index],
            labels=self.labels[index],
            points=None if self.points is None else self.points[index],
            columns={name: values[index] for name, values in self.columns.items()},
        )

    @property
    def headings(self) -> np.ndarray:
        """(N,) degrees clockwise from up that each object faces; NaN if it has no heading."""
        return self.columns.get("heading", np.full(len(self), np.nan))

    @property
    def track_ids(self) -> np.ndarray | None:
        """(N,) each box's track, from 1; None unless the boxes come from `Detector.track`."""
        return self.columns.get("track_id")

    @property
    def frame(self) -> FrameInfo | None:
        """The video frame of the boxes; None unless they come from `Detector.track`."""
        return self.source_info.frame

    @property
    def names(self) -> np.ndarray:
        """(N,) each box's class name."""
        return np.array(self.class_names, object)[self.labels]

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """A GeoJSON feature collection: in WGS 84, or in pixels without a georeference."""
        georeference = self.source_info.georeference
        shapes = build_layer_shapes(self.label_corners, georeference, degrees=True)
        return to_geojson(shapes, compute_attributes(self), in_pixels=georeference is None)

    def to_xywhr(self) -> np.ndarray:
        """Return (N, 5) center x and y, long side, short side and angle of the long side.

        The angle is in radians clockwise on screen, in [-pi/2, pi/2): MMRotate's "le90".
        """
        boxes = corners_to_boxes(self.corners.astype(float))
        boxes[:, 4] = np.radians((90 - boxes[:, 4]) % 180 - 90)
        return boxes

    def plot(self, image: Any = None) -> np.ndarray:
        """Return (H, W, 3) RGB pixels of the boxes over `image`, by default their source image."""
        return pkgutil.resolve_name(_PLOT_FUNCTION)(self, image)

    def save(self, path: str | Path) -> None:
        """Write the result of `plot`, or by the suffix of `path` a .csv, .geojson or .gpkg file."""
        pkgutil.resolve_name(_SAVE_FUNCTION)(self, Path(path))

    def _repr_png_(self) -> bytes | None:
        """Render a detector's boxes over their image, for a notebook."""
        render_png = self.source_info.render_png
        return render_png(self) if render_png else None

    @property
    def label_corners(self) -> np.ndarray:
        """(N, 4, 2) corners in the order of label files: the front edge first, if there is one."""
        directions = to_directions(np.nan_to_num(self.headings))
        front_first = roll_corners_to_heading(self.corners, directions)
        return np.where(np.isfinite(self.headings)[:, None, None], front_first, self.corners)

    @classmethod
    def join(cls, parts: Sequence["Detections"], class_names: list[str]) -> "Detections":
        """Concatenate detections. With no parts, the result is empty."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if not parts:
            return cls(np.zeros((0, 4, 2)), np.zeros(0), np.zeros(0, int), class_names)
        points = [part.points for part in parts if part.points is not None]
        return cls(
            np.concatenate([part.corners for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.labels for part in parts]),
            class_names,
            np.concatenate(points) if len(points) == len(parts) else None,
            {name: np.concatenate([p.columns[name] for p in parts]) for name in parts[0].columns},
            parts[0].source_info,
        )
