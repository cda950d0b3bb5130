"""The per-image record that every label format is read into."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

TRUNCATED = 2  # The DOTA devkit's difficulty of an object that is truncated by its tile.
UNKNOWN_HEADING = "_unknown_heading"  # an extra that marks oriented labels whose front is unknown
_UNBOUNDED_IMAGE = shapely.box(0, 0, 1e7, 1e7)  # Substitutes for an image of unknown size.


class LabelType(IntEnum):
    """The information that a label's four corners carry about its object."""

    ORIENTED = 0  # The corners fit the object.
    HEADING = 1  # As ORIENTED, and the edge from the first corner to the second is the front.
    HBB = 2  # The corners are the axis-aligned bounding box, so the orientation is unknown.
    POINT = 3  # The corners are a square of one pixel around a point on the object.
    LINE = 4  # They are one pixel wide, and run from tail to nose. The first edge is the nose.


@functools.cache
def normalize_class_name(name: str) -> str:
    """Return a key that is invariant to case, Unicode form and word separators."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


@dataclass
class Sample:
    """The labels of one image, which has N objects. It holds no pixels.

    Coordinates are in pixels of the image as it is displayed.
    """

    name: str
    image: Path | None = None  # None if the image is missing and `labels_only` is set
    corners: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 2)))  # (N, 4, 2)
    classes: np.ndarray = field(default_factory=lambda: np.zeros(0, object))  # (N,) names
    difficulty: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # 0, 1 or TRUNCATED
    source_locations: np.ndarray = field(default_factory=lambda: np.zeros(0, object))  # "file:line"
    size: tuple[int, int] = (0, 0)  # width and height, once the image has been opened
    gsd: float | None = None  # the ground sample distance, in meters per pixel
    # The region in which every object is labeled, or None for the full image. The rest is
    # neither object nor background. Ignored regions and crowds are holes in it.
    area: shapely.Geometry | None = None
    label_types: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # (N,) of `LabelType`
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # (N,) user-defined attributes
    aspect: float = 1.0  # pixel width / pixel height, in ground units
    has_drawn_area: bool = False  # whether `area` comes from a user's GIS layer
    # Objects of these classes may have no label, so no location is background for them.
    unlabeled_classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not len(self.label_types):
            self.label_types = np.full(len(self.corners), LabelType.ORIENTED)
        if not len(self.difficulty):
            self.difficulty = np.zeros(len(self.corners), int)
        if not len(self.source_locations):
            self.source_locations = np.full(len(self.corners), self.name, object)

    @property
    def is_unsized(self) -> np.ndarray:
        """The (N,) mask of points and lines, whose corners do not give the object's size."""
        return self.label_types >= LabelType.POINT

    @property
    def image_name(self) -> str:
        """The image's file name in a converted dataset."""
        return self.name + (self.image.suffix if self.image else "")

    def get_extra(self, key: str) -> np.ndarray:
        """Return an attribute's (N,) values, which are None if no object has it."""
        return self.extras.get(key, np.full(len(self.corners), None))

    def relabel(self, rows: np.ndarray, corners: np.ndarray, types: Any, **extras: Any) -> Self:
        """Return a copy whose objects `rows` have these corners, label types and attributes."""
        result = self.select(np.arange(len(self.corners)))
        result.corners[rows], result.label_types[rows] = corners, types
        for key, values in extras.items():
            result.extras[key] = result.get_extra(key)
            result.extras[key][rows] = values
        return result

    def get_image_box(self) -> shapely.Geometry:
        """Return the rectangle of the full image."""
        return shapely.box(0, 0, *self.size)

    def get_polygons(self) -> np.ndarray:
        """Return the (N,) convex hulls of the objects, as Shapely geometries."""
        return shapely.convex_hull(shapely.polygons(self.corners))

    def exclude_regions(self, regions: np.ndarray) -> None:
        """Subtract Shapely geometries from the labeled area, except under labeled objects."""
        if len(regions):
            image_box = self.get_image_box() if all(self.size) else _UNBOUNDED_IMAGE
            ignored = shapely.union_all(shapely.make_valid(regions))
            objects = self.get_polygons()
            ignored -= shapely.union_all(objects[shapely.intersects(ignored, objects)])
            self.area = (image_box if self.area is None else self.area) - ignored

    def is_unlabeled(self, class_names: Iterable[str]) -> bool:
        """Return whether all of `class_names` are among `unlabeled_classes`."""
        return bool(self.unlabeled_classes) and set(class_names) <= set(self.unlabeled_classes)

    def append(self, other: "Sample") -> Self:
        """Return a copy that also has the objects of `other`, whose `extras` become None."""
        names = "corners", "classes", "difficulty", "source_locations", "label_types"
        arrays: dict[str, Any] = {
            name: np.concatenate([vars(self)[name], vars(other)[name]]) for name in names
        }
        padding = np.full(len(other.corners), None)
        extras = {key: np.concatenate([values, padding]) for key, values in self.extras.items()}
        return replace(self, **arrays, extras=extras)

    def select(self, index: np.ndarray) -> Self:
        """Return a copy with only the objects that `index` selects."""
        return replace(
            self,
            corners=self.corners[index],
            classes=self.classes[index],
            difficulty=self.difficulty[index],
            source_locations=self.source_locations[index],
            label_types=self.label_types[index],
            extras={key: values[index] for key, values in self.extras.items()},
        )
