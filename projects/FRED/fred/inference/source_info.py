"""Recording the source of detections, and reopening it to draw them."""

import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from fred.imagery.images import Source, open_scene
from fred.imagery.scene import Scene
from fred.structures.detections import Detections
from fred.structures.pixel_scaling import FILL_COLOR
from fred.structures.source_info import SourceInfo
from fred.utils.errors import InputError
from fred.visualization.boxes import draw_boxes, draw_scene
from fred.visualization.png import encode_png

_MAX_PLOT_PIXELS = 64_000_000  # A larger scene is downscaled.

_latest_source: list[object] = []


def _reference_pixels(source: object) -> Callable[[], object] | None:
    """Return a function that returns `source`, without keeping decoded pixels in memory."""
    if isinstance(source, bytes | bytearray):
        return lambda: source
    return weakref.ref(source) if isinstance(source, np.ndarray | Image.Image) else None


def build_source_info(scene: Scene, source: object, gsd: float | None = None) -> SourceInfo:
    """Describe `scene`, which was opened from `source`. `gsd` overrides the scene's."""
    file = Path(scene.name).absolute() if os.path.isfile(scene.name) else None
    pixels, gsd = _reference_pixels(source), gsd or scene.gsd
    return SourceInfo(scene.georeference, gsd, scene.size, scene.scaling, file, pixels, _render_png)


def retain_source(info: SourceInfo) -> None:
    """Keep the latest source in memory, so that `detector(read_image()).plot()` has its pixels."""
    is_small = info.size is not None and math.prod(info.size) <= _MAX_PLOT_PIXELS
    _latest_source[:] = [info.array()] if info.array and is_small else []


def _find_source(info: SourceInfo) -> Source | None:
    if info.array is not None and (pixels := info.array()) is not None:
        return pixels
    return info.file if info.file is not None and info.file.exists() else None


def _render_png(detections: Detections) -> bytes:
    """Draw `detections` over their source image, or over a blank one if it no longer exists."""
    info = detections.source_info
    assert info.size is not None
    if (source := _find_source(info)) is not None:
        scene = open_scene(source, info.scaling)
    else:
        scene = open_scene(np.broadcast_to(np.array(FILL_COLOR, np.uint8), (*info.size[::-1], 3)))
    with scene:
        return encode_png(draw_scene(scene, detections))


def plot_detections(detections: Detections, image: Source | None = None) -> np.ndarray:
    """Return (H, W, 3) RGB pixels of `detections` over `image`, by default their source."""
    source = _find_source(detections.source_info) if image is None else image
    if source is None:
        raise InputError("the source image is not in memory or a local file; call plot(image)")
    with open_scene(source, detections.source_info.scaling) as scene:
        if math.prod(scene.size) > _MAX_PLOT_PIXELS:
            return draw_scene(scene, detections)
        return draw_boxes(scene.read_rgb(), detections)
