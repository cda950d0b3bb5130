"""An audit's windows as images with labelme files, for X-AnyLabeling."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from fred.imagery.scene import Scene
from fred.imagery.windows import Window
from fred.labels.formats.labelme import read_labelme
from fred.labels.formats.parsing import expect_structure, read_json
from fred.labels.report import Report
from fred.labels.writing import format_labelme
from fred.structures.sample import Sample
from fred.utils.errors import InputError
from fred.utils.files import encode_text
from fred.visualization.png import encode_png

from .grid import WindowGrid
from .plan import AuditPlan, SampledWindow

IMAGE_DIRECTORY = "windows"
_CONTEXT_FRACTION = 0.5  # An image extends this fraction of the window's side beyond the window.
_CONTEXT_BRIGHTNESS = 0.5


def get_context_bounds(grid: WindowGrid, window: SampledWindow) -> Window:
    """Return the bounds of a window with its surroundings, in the scene's pixels."""
    margin = _CONTEXT_FRACTION * grid.window_size * np.array([-1, -1, 1, 1])
    bounds = (window.shape.bounds + margin).round().astype(int).tolist()
    return Window(*bounds).clip_to_size(grid.footprint.size)


def write_review_image(
    directory: Path, scene: Scene, grid: WindowGrid, window: SampledWindow, objects: Sample
) -> None:
    """Write a window with dimmed surroundings, and those of `objects` that intersect it."""
    bounds = get_context_bounds(grid, window)
    pixels = scene.read_rgb(bounds).copy()
    y, x = np.ogrid[bounds.slices]
    shapely.prepare(window.shape)
    is_context = ~shapely.contains_xy(window.shape, x + 0.5, y + 0.5)
    pixels[is_context] = pixels[is_context] * _CONTEXT_BRIGHTNESS
    path = directory / IMAGE_DIRECTORY / f"{window.stem}.png"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encode_png(pixels))

    objects = objects.select(shapely.intersects(window.shape, objects.get_polygons()))
    objects = replace(objects, corners=objects.corners - bounds[:2], size=bounds.size)
    document = json.loads(format_labelme(objects, path.name))
    document |= dict(checked=False, flags=dict(reviewed=False))
    path.with_suffix(".json").write_bytes(encode_text(json.dumps(document, ensure_ascii=False)))


def read_review_images(
    directory: Path, plan: AuditPlan, report: Report
) -> tuple[np.ndarray, list[Sample]]:
    """Return the (S,) mask of reviewed windows, and each one's objects in its scene's pixels."""
    is_marked, samples = np.zeros(len(plan.windows), bool), []
    for index, window in enumerate(plan.windows):
        path = directory / IMAGE_DIRECTORY / f"{window.stem}.json"
        samples.append(Sample(window.stem))
        if not path.exists():
            report.warn("window(s) without a label file, treated as unreviewed", path)
            continue
        bounds, document = (
            get_context_bounds(plan.grids[window.scene_index], window),
            read_json(path),
        )
        with report.collect(path), expect_structure("a labelme file"):
            marks = document.get("checked"), (document.get("flags") or {}).get("reviewed")
            is_marked[index] = any(mark is True for mark in marks)
            [labels] = read_labelme(path, document, report)
            if labels.size not in (None, bounds.size):
                raise InputError(f"states the image size {labels.size}, expected {bounds.size}")
            samples[index] = labels.to_sample(window.stem, None, report)
            samples[index].corners += bounds[:2]
    return is_marked, samples
