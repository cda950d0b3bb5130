"""The state that the sampling step of an audit saves for the estimation step."""

import bisect
import functools
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely

from fred.evaluation.count_estimation import WindowSample
from fred.labels.discovery import AUDIT_MANIFEST
from fred.labels.formats.parsing import read_json
from fred.outputs.footprint import Footprint
from fred.outputs.store import RECORDS_DIRECTORY
from fred.utils.errors import InputError

from .grid import WindowGrid, build_grids

_FORMAT = 1
_STATE_FILE = f"{RECORDS_DIRECTORY}/audit.npz"


class SampledWindow(NamedTuple):
    number: int  # its position in the review order, from 1
    scene_index: int
    window_index: int
    shape: shapely.Geometry  # in the scene's pixels

    @property
    def stem(self) -> str:
        return f"{self.number:04d}"


class TrainingImage(NamedTuple):
    """An image file for the dataset, which shows a scene or a part of it."""

    path: str  # relative to the audit directory
    fingerprint: str
    origin: tuple[int, int]  # the position of its first pixel in the scene
    size: tuple[int, int]


@dataclass
class AuditPlan:
    """A sample of windows, and the D detections of the run."""

    review_format: str
    class_names: list[str]  # the audited classes
    other_class_names: list[str]  # the model's other classes, which the windows do not label
    zones: str | None  # the path of the run's zone layer, relative to the audit directory
    grids: list[WindowGrid]
    sample: WindowSample
    centers: np.ndarray  # (D, 2) in the pixels of each one's scene
    labels: np.ndarray  # (D,) indices into `class_names`
    window_indices: np.ndarray  # (D,)
    training_images: list[TrainingImage]  # one for each sampled window

    @functools.cached_property
    def windows(self) -> list[SampledWindow]:
        """The sampled windows, in review order."""
        windows, starts = [], [grid.first_index for grid in self.grids]
        for number, index in enumerate(self.sample.indices.tolist(), 1):
            scene_index = bisect.bisect(starts, index) - 1
            shape = self.grids[scene_index].get_window(index)
            windows.append(SampledWindow(number, scene_index, index, shape))
        return windows

    def group_windows(self) -> dict[int, list[SampledWindow]]:
        """Return the sampled windows by scene index."""
        groups: dict[int, list[SampledWindow]] = {}
        for window in self.windows:
            groups.setdefault(window.scene_index, []).append(window)
        return groups

    def save(self, directory: Path) -> None:
        manifest = dict(
            format=_FORMAT,
            review_format=self.review_format,
            class_names=self.class_names,
            other_class_names=self.other_class_names,
            zones=self.zones,
            window_size=self.grids[0].window_size,
            training_images=self.training_images,
        )
        (directory / AUDIT_MANIFEST).write_text(json.dumps(manifest))
        (directory / RECORDS_DIRECTORY).mkdir(exist_ok=True)
        np.savez_compressed(
            directory / _STATE_FILE,
            footprints=np.bytes_(json.dumps([grid.footprint.to_dict() for grid in self.grids])),
            centers=self.centers,
            labels=self.labels,
            window_indices=self.window_indices,
            **self.sample._asdict(),
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        if not (path := directory / AUDIT_MANIFEST).is_file():
            raise InputError(f"{directory}: has no {path.name}; create it with `fred audit sample`")
        manifest = read_json(path)
        try:
            if manifest["format"] != _FORMAT:
                raise InputError(f"{path}: has format {manifest['format']}, expected {_FORMAT}")
            with np.load(directory / _STATE_FILE) as arrays:
                footprints = map(Footprint.from_dict, json.loads(arrays["footprints"].item()))
                return cls(
                    manifest["review_format"],
                    manifest["class_names"],
                    manifest["other_class_names"],
                    manifest["zones"],
                    build_grids(list(footprints), manifest["window_size"]),
                    WindowSample(*(arrays[name] for name in WindowSample._fields)),
                    arrays["centers"],
                    arrays["labels"],
                    arrays["window_indices"],
                    [
                        TrainingImage(image, fingerprint, tuple(origin), tuple(size))
                        for image, fingerprint, origin, size in manifest["training_images"]
                    ],
                )
        except InputError:
            raise
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: it or {_STATE_FILE} is missing or corrupt") from error
