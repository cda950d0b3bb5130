"""Aerial-like scenes with exact labels, for the demo and the tests.

Every object has a front and a back: an equivariant vector is zero at the center of a perfectly
symmetric one.
"""

import math
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import shapely

from fred.labels.writing import format_dota
from fred.structures.sample import LabelType, Sample
from fred.utils.files import write_text

TANK = "water-tank"
_SUPERSAMPLING = 3
_LENGTHS = {"plane": (38, 62), "ship": (34, 70), "vehicle": (18, 28), TANK: (16, 40)}
_ASPECTS = {"plane": (0.8, 0.95), "ship": (0.24, 0.34), "vehicle": (0.42, 0.52), TANK: (1, 1)}
# Half polygons, mirrored about the axis, in fractions of the box; the front is at +0.5.
_PLANE = [(0.5, 0), (0.42, 0.06), (0.14, 0.07), (-0.08, 0.5), (-0.17, 0.5), (-0.08, 0.07),
          (-0.34, 0.05), (-0.45, 0.2), (-0.5, 0.2), (-0.47, 0)]  # fmt: skip
_DISC = [(math.cos(n * math.pi / 12) / 2, math.sin(n * math.pi / 12) / 2) for n in range(13)]
_PARTS = {  # polygon and brightness
    TANK: [(_DISC, 1.0), ([(0.3, 0.08), (0.12, 0.08)], 0.5)],
    "plane": [(_PLANE, 1.0), ([(0.44, 0.03), (0.36, 0.045)], 0.3)],
    "ship": [
        ([(0.5, 0), (0.36, 0.34), (0.15, 0.5), (-0.5, 0.5)], 1.0),
        ([(0.2, 0.28), (-0.14, 0.28)], 0.75),
        ([(-0.24, 0.36), (-0.42, 0.36)], 0.35),
    ],
    "vehicle": [([(0.5, 0.4), (0.42, 0.5), (-0.5, 0.5)], 1.0), ([(0.26, 0.42), (0.08, 0.42)], 0.2)],
}
_BOX = np.array([[0.5, -0.5], [0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5]])  # the front edge first


def _make_noise(rng: np.random.Generator, size: tuple[int, int], cell_size: int) -> np.ndarray:
    coarse = rng.standard_normal((size[1] // cell_size + 2, size[0] // cell_size + 2))
    return cv2.resize(coarse.astype(np.float32), size, interpolation=cv2.INTER_CUBIC)


def _make_terrain(rng: np.random.Generator, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W, 3) colors of fields, roads, trees and water, and the (H, W) water mask."""
    dryness = (_make_noise(rng, size, 70)[..., None] * 0.5 + 0.5).clip(0, 1)
    land = dryness * np.array([150, 138, 108]) + (1 - dryness) * np.array([78, 104, 64])
    for _ in range(sum(size) // 200):
        start, end = (rng.uniform(-0.5, 1.5, (2, 2)) * size).astype(int).tolist()
        cv2.line(land, start, end, (108, 108, 112), int(rng.integers(8, 18)))
    for _ in range(size[0] * size[1] // 4000):
        center = (rng.random(2) * size).astype(int).tolist()
        cv2.circle(land, center, int(rng.integers(3, 8)), (44, 72, 42), -1)
    water = _make_noise(rng, size, 170) + 0.1 * _make_noise(rng, size, 25) > 0.3
    colors = np.where(water[..., None], np.array([36, 68, 96]), land)
    return colors + 4 * _make_noise(rng, size, 4)[..., None], water


def make_scene(
    rng: np.random.Generator,
    size: tuple[int, int],
    *,
    tanks: bool = False,
    hbb_source: Literal["box", "object"] | None = None,
) -> tuple[np.ndarray, Sample]:
    """Return an (H, W, 3) RGB scene of the given width and height, and its labels.

    Args:
        tanks: add round objects, which are labeled with axis-aligned squares.
        hbb_source: return HBB labels that enclose each object's oriented box or the object itself.
            The pixels are the same.
    """
    terrain, water = _make_terrain(rng, size)
    canvas = cv2.resize(terrain, None, fx=_SUPERSAMPLING, fy=_SUPERSAMPLING)
    bounds, boxes, classes = shapely.box(0, 0, *size), [], []
    occupied = shapely.Polygon()
    land_classes = ["plane", "vehicle", TANK] if tanks else ["plane", "vehicle"]
    for _ in range(size[0] * size[1] // 2200):
        center, angle = rng.random(2) * size, rng.uniform(0, math.tau)
        is_water = water[int(center[1]), int(center[0])]
        name = "ship" if is_water else str(rng.choice(land_classes))
        length = rng.uniform(*_LENGTHS[name])
        cos, sin = math.cos(angle), math.sin(angle)
        width = length * rng.uniform(*_ASPECTS[name])
        axes = np.array([[cos, sin], [-sin, cos]]) * [[length], [width]]
        box = shapely.Polygon(_BOX @ axes + center)
        if not bounds.contains(box) or occupied.intersects(box):
            continue
        occupied = occupied.union(box.buffer(3))
        color = rng.uniform(190, 250) + rng.uniform(-90 if name == "vehicle" else -20, 5, 3)
        polygons = [
            np.concatenate([half, np.multiply(half, (1, -1))[::-1]]) @ axes + center
            for half, _ in _PARTS[name]
        ]
        for polygon, (_, brightness) in zip(polygons, _PARTS[name], strict=True):
            points = np.round(polygon * _SUPERSAMPLING - 0.5).astype(np.int32)
            cv2.fillPoly(canvas, [points], (color * brightness).tolist())
        corners = _BOX @ axes + center
        if hbb_source or name == TANK:
            enclosed = corners if hbb_source == "box" and name != TANK else polygons[0]
            corners = _BOX * np.ptp(enclosed, axis=0) + (enclosed.min(0) + enclosed.max(0)) / 2
        boxes.append(corners)
        classes.append(name)
    pixels = cv2.resize(canvas, size, interpolation=cv2.INTER_AREA)
    pixels = pixels + rng.normal(0, 3, terrain.shape)
    names, count = np.array(classes, object), len(classes)
    labels = Sample(
        "", None, np.reshape(boxes, (count, 4, 2)), names, np.zeros(count, int), names, size
    )
    labels.label_types[:] = LabelType.HBB if hbb_source else LabelType.ORIENTED
    return pixels.clip(0, 255).astype(np.uint8), labels


def write_scenes(
    directory: Path, count: int, size: tuple[int, int], seed: int, tanks: bool = False
) -> None:
    """Write `images/` and `labelTxt/` in DOTA's format."""
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels, labels = make_scene(rng, size, tanks=tanks)
        name = f"S{seed}{index:04d}"
        cv2.imwrite(str(directory / "images" / f"{name}.png"), pixels[..., ::-1])
        write_text(directory / "labelTxt" / f"{name}.txt", format_dota(labels))
