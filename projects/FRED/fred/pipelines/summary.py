"""The outcome of a detection job."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from .input_lists import Failure


@dataclass
class Summary:
    """The counts and errors of a job, for its final message."""

    done: int = 0
    skipped: int = 0
    in_pixels: int = 0  # scenes without a georeference, whose layers are in pixels
    videos: int = 0  # how many of `done` are videos
    boxes: Counter[str] = field(default_factory=Counter)  # by class; a track counts once
    scales: Counter[str] = field(default_factory=Counter)  # inputs by `describe_scale`
    dates: Counter[str] = field(default_factory=Counter)  # scenes by their STAC item's date
    edited: list[Path] = field(default_factory=list)  # files kept because the user edited them
    failures: list[Failure] = field(default_factory=list)
    failed_names: list[str] = field(default_factory=list)
    failed_list: Path | None = None  # the file that lists `failures`, once the job has ended

    def add(self, other: "Summary") -> None:
        for name, value in vars(other).items():
            if value:
                vars(self)[name] += value
