"""Discovery of a directory's image and label files, and of the splits that their paths name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fred.imagery.listing import IMAGE_SUFFIXES, list_files
from fred.labels.formats.gis_roles import GIS_SUFFIXES, is_area_file
from fred.labels.formats.tables import read_header
from fred.labels.formats.yolo import read_yaml
from fred.utils.errors import InputError

LABEL_SUFFIXES = {".txt", ".xml", ".json", ".ndjson", ".csv", *GIS_SUFFIXES}
SPLITS = {  # by alias, longest first
    "trainval": "trainval",
    **dict.fromkeys(["training", "train"], "train"),
    **dict.fromkeys(["validation", "valid", "val"], "val"),
    **dict.fromkeys(["testing", "test"], "test"),
}
_SPLIT = f"(?P<split>{'|'.join(SPLITS)})"
_ANY_SPLIT = f"({'|'.join(SPLITS)})"


def _compile_directory_pattern(names: str) -> re.Pattern[str]:
    """Compile a pattern for `names` with an optional split: "trainimg", "JPEGImages-test"."""
    return re.compile(rf"({_ANY_SPLIT}[\W_]?)?({names})([\W_]?{_ANY_SPLIT})?", re.IGNORECASE)


_IMAGE_DIRECTORY = _compile_directory_pattern("images?|imgs?|allimages|jpegimages")
# In order of priority: the first match that contains labels is read.
_LABEL_DIRECTORIES = [
    _compile_directory_pattern(names)
    for names in ("labeltxt", r"labeltxt-v[\d.]+", "annfiles", "labels?|labelxmls?", "annotations?")
]
_VERSION = re.compile(r"v\d\.\d", re.IGNORECASE)
_SPLIT_DIRECTORY = re.compile(
    rf"(.*[\W_])?{_SPLIT}[\W_]?(\d*|set|data|split|images?|imgs?|labels?|annotations?)",
    re.IGNORECASE,
)
_SPLIT_FILE = re.compile(
    rf"(.*[\W_])?{_SPLIT}\d*([\W_](annotations?|labels?|instances|coco|obb|\d+))*\.(json|xml|csv)",
    re.IGNORECASE,
)
_EXCLUDED_DIRECTORY = re.compile(r"\..*|__macosx|runs|imagesets|segmentation.*", re.IGNORECASE)
_CLASS_NAME_FILES = ["data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names"]
_NON_LABEL_FILE = re.compile(  # unless an image has the same stem
    rf"(classes|labelmap|notes|readme.*|licen[cs]e.*|task[12]_.*)\.\w+|{_ANY_SPLIT}\.txt"
    r"|.*\.(aux|shp|tif)\.xml",  # a GIS's metadata
    re.IGNORECASE,
)
UNLABELED_LIST = re.compile(r"((?P<stem>.+)\.)?unlabell?ed[-_ ]classes\.txt", re.IGNORECASE)
AUDIT_MANIFEST, AUDIT_DATASET = "audit.json", ".fred/dataset"  # written by `fred audit`
_MAX_DEPTH = 4  # The maximum recursion depth of the search for images and labels.


@dataclass
class SplitFiles:
    """The files of one split."""

    images: list[Path] = field(default_factory=list)
    labels: list[Path] = field(default_factory=list)
    names_file: Path | None = None  # the file that lists the classes
    # Images without a split. They belong to this one if its label files name them.
    candidate_images: list[Path] = field(default_factory=list)
    # Images of other splits. This split's label files may name them, and those labels are skipped.
    other_split_images: list[Path] = field(default_factory=list)
    manifest_split: str | None = None  # Only the NDJSON records of this split are read.
    warnings: list[tuple[str, object]] = field(default_factory=list)  # (message, location)

    @property
    def all_images(self) -> list[Path]:
        return self.images + self.candidate_images

    def find_label_directories(self, root: Path) -> list[Path]:
        """Return the ancestors of the first label file, up to `root`."""
        return [p for p in self.labels[0].parents if p.is_relative_to(root)] if self.labels else []


def is_image_directory(path: Path) -> bool:
    return bool(_IMAGE_DIRECTORY.fullmatch(path.name))


def find_child(directory: Path, names: Sequence[str]) -> Path | None:
    """Return the first of `names` that exists in `directory`, ignoring case."""
    entries = {path.name.lower(): path for path in directory.glob("*")}
    return next((entries[name] for name in names if name in entries), None)


def find_names_file(*directories: Path) -> Path | None:
    """Return the first file in `directories` that lists class names."""
    for directory in dict.fromkeys(directories):
        if names_file := find_child(directory, _CLASS_NAME_FILES):
            return names_file
        for path in list_files(directory, {".yaml", ".yml"}, recursive=False):
            if "names" in read_yaml(path):
                return path
    return None


def _may_hold_labels(path: Path) -> bool:
    """Return False for a list of unlabeled classes, or a table without coordinates."""
    if path.suffix.lower() == ".csv":
        return read_header(path) is not None
    return not UNLABELED_LIST.fullmatch(path.name)


def filter_label_files(files: Sequence[Path], images: Sequence[Path]) -> list[Path]:
    """Return `files` without those such as `notes.txt`, unless an image has the same stem."""
    stems = {image.stem.casefold() for image in images}
    files = list(filter(_may_hold_labels, files))
    return [p for p in files if p.stem.casefold() in stems or not _NON_LABEL_FILE.fullmatch(p.name)]


def infer_split(path: Path, root: Path, use_name: bool = False) -> str | None:
    """Infer a split from the directories below `root`, or with `use_name` from the file name."""
    matches = [_SPLIT_DIRECTORY.fullmatch(part) for part in path.parent.relative_to(root).parts]
    match = next(filter(None, matches), None) or (use_name and _SPLIT_FILE.fullmatch(path.name))
    return SPLITS[match["split"].lower()] if match else None


def _select_label_dirs(children: list[Path], version: str | None, source: SplitFiles) -> list[Path]:
    """Return the directories in `children` that contain the labels to read."""
    for pattern in _LABEL_DIRECTORIES:
        paths = [path for path in children if pattern.fullmatch(path.name)]
        if paths and _VERSION.search(paths[0].name):  # DOTA has one directory for each version.
            if version is None and len(paths) > 1:
                message = f"path(s) with several versions of labels, read as {paths[0].name}"
                source.warnings.append((message, paths[0].parent))
            paths = [path for path in paths if path.name.lower().endswith(version or "")][:1]
        if any(_may_hold_labels(f) for path in paths for f in list_files(path, LABEL_SUFFIXES)):
            return paths
    return []


def _collect_files(directory: Path, version: str | None, source: SplitFiles, depth: int) -> None:
    """Add the images and labels of `directory` to `source`, recursing where needed."""

    def list_labels(directories: list[Path], recursive: bool = True) -> list[Path]:
        files = [f for path in directories for f in list_files(path, LABEL_SUFFIXES, recursive)]
        return filter_label_files(files, images)

    if directory.name == "windows" and (directory.parent / AUDIT_MANIFEST).is_file():
        raise InputError(f"{directory}: has unreviewed windows too; pass {directory.parent}")
    if (directory / AUDIT_MANIFEST).is_file() and (directory / ".fred").is_dir():
        if not (directory / AUDIT_DATASET).is_dir():  # Its other files hold unreviewed detections.
            raise InputError(
                f"{directory}: has no reviewed labels; run `fred audit estimate` on it"
            )
        directory /= AUDIT_DATASET
    children = sorted(
        p for p in directory.iterdir() if not _EXCLUDED_DIRECTORY.fullmatch(p.name) and p.is_dir()
    )
    image_dirs = [path for path in children if is_image_directory(path)]
    patterns = _IMAGE_DIRECTORY, *_LABEL_DIRECTORIES
    others = [path for path in children if not any(p.fullmatch(path.name) for p in patterns)]
    splits = [path for path in others if _SPLIT_DIRECTORY.fullmatch(path.name)]

    images = [image for path in image_dirs for image in list_files(path, IMAGE_SUFFIXES)]
    images = images or list_files(directory, IMAGE_SUFFIXES, recursive=False)
    adjacent, top_level = list_labels(image_dirs), list_labels([directory], recursive=False)
    labels = list_labels(_select_label_dirs(children, version, source)) or adjacent
    areas = [path for path in adjacent + top_level if is_area_file(path)]
    if all(path in areas for path in labels):  # Areas alone label no objects.
        labels = top_level
    source.images += images
    source.labels += dict.fromkeys(labels + areas)
    if depth < _MAX_DEPTH and (splits or not (images and labels)):
        for path in splits or others:
            _collect_files(path, version, source, depth + 1)


def list_dataset_files(directory: Path, version: str | None = None) -> SplitFiles:
    """List all images and labels in `directory`, regardless of their splits.

    A directory without images or labels is searched recursively. That finds the parts of a
    download, per-class directories, and the top-level directory of an extracted archive.

    Args:
        version: of DOTA's labels, such as "v1.5". Defaults to the one in the path, if any.
    """
    source = SplitFiles()
    if directory.is_dir():
        versions = _VERSION.findall(" ".join(directory.absolute().parts[-2:]).lower())
        _collect_files(directory, version or (versions[-1] if versions else None), source, 0)
        source.names_file = find_names_file(*source.find_label_directories(directory), directory)
    return source
