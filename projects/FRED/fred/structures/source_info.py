"""`SourceInfo`, the scene metadata that detections require for georeferencing and rendering."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .georeference import Georeference
from .pixel_scaling import PixelScaling


class FrameInfo(NamedTuple):
    """The position of a frame in its video."""

    number: int  # from 0
    time: float  # seconds from the first frame
    to_first_frame: np.ndarray  # (3, 3) homography from this frame's pixels to the first frame's


@dataclass(frozen=True)
class SourceInfo:
    """A scene's metadata. It holds no pixels or open files, so it can be pickled."""

    georeference: Georeference | None = None
    gsd: float | None = None  # meters per pixel; used only if there is no georeference
    size: tuple[int, int] | None = None
    scaling: PixelScaling | None = None
    file: Path | None = None
    # Returns the caller's array, Pillow image or bytes. The first two are referenced weakly.
    array: Any = field(default=None, compare=False)
    render_png: Callable[[Any], bytes] | None = None  # draws `Detections` over the scene
    frame: FrameInfo | None = field(default=None, compare=False)  # set for a frame of a video

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "array": None}
