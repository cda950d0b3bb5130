"""Assignment of a dataset's files to splits, by its `data.yaml`, directories or image lists."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fred.imagery.listing import IMAGE_SUFFIXES, list_files
from fred.labels.formats.gis_roles import is_area_file, strip_area_suffix
from fred.labels.formats.ndjson import is_ndjson
from fred.labels.formats.parsing import read_lines
from fred.labels.formats.tables import EXPECTED_COLUMNS
from fred.labels.formats.yolo import is_yaml, read_yaml
from fred.utils.errors import InputError

from .discovery import (
    LABEL_SUFFIXES,
    SPLITS,
    SplitFiles,
    filter_label_files,
    find_child,
    find_names_file,
    infer_split,
    list_dataset_files,
)
from .image_index import ImageIndex, get_image_stem, parse_path
from .manifests import split_by_manifests

_EXPECTED_LAYOUT = """Expected:
  DATA/images/a.png, ...                or   DATA/train/images/, DATA/train/labelTxt/
  DATA/labelTxt/a.txt, ...                   DATA/val/images/,   DATA/val/labelTxt/
Labels may also be YOLO, COCO, XML, labelme, NDJSON, CSV or GIS, in labels/ or beside the images."""
_MISSING_IMAGE_WARNING = "listed image(s) not found, skipped"


def _resolve_path(directory: Path, base: str, entry: str) -> Path | None:
    """Resolve a path from a `data.yaml` or an image list. Return None if it does not exist.

    Such paths are often stale: Roboflow's start with "../", CVAT's with "data/", and `path` is
    specific to one machine. So each trailing subpath is also tried relative to `directory`.

    Args:
        base: the `path` of a `data.yaml`, or "" for a list.
    """
    relative = parse_path(entry)
    subpaths = [Path(*relative.parts[n:]) for n, part in enumerate(relative.parts) if part != ".."]
    local = [directory / path for path in subpaths[:-1] or subpaths if not path.is_absolute()]
    literal = [directory / parse_path(base) / relative, directory / relative]
    return next((path for path in (*local[:1], *literal, *local) if path.exists()), None)


def _add_listed_images(source: SplitFiles, list_file: Path, root: Path) -> None:
    """Add the images that a text file lists. A stale path is matched by name under `root`."""
    index = None
    for location, line in read_lines(list_file, comment="# "):
        image = _resolve_path(list_file.parent, "", line)
        if image is None:
            index = index or ImageIndex(list_files(root, IMAGE_SUFFIXES))
            image = index.find(parse_path(line))
        if image is None:
            source.warnings.append((_MISSING_IMAGE_WARNING, location))
        else:
            source.images.append(image)


def _find_yolo_label_directory(images: Path) -> Path:
    """Return `images` with its last "images" part replaced by "labels", if that exists."""
    if "images" in images.parts:
        last = len(images.parts) - 1 - images.parts[::-1].index("images")
        for name in ("labelTxt", "labels"):
            if (path := Path(*images.parts[:last], name, *images.parts[last + 1 :])).is_dir():
                return path
    return images


def _list_yaml_split(yaml_file: Path, base: str, entries: str | list[str]) -> SplitFiles:
    """List one split of a `data.yaml`, whose `entries` are directories or image lists."""
    source, root = SplitFiles(names_file=yaml_file), yaml_file.parent
    for entry in [entries] if isinstance(entries, str) else entries:
        if (path := _resolve_path(root, base, str(entry))) is None:
            raise InputError(f"{yaml_file}: {entry} does not exist")
        if path.is_dir():
            source.images += list_files(find_child(path, ["images"]) or path, IMAGE_SUFFIXES)
        else:
            _add_listed_images(source, path, root)
    source.images = list(dict.fromkeys(source.images))
    listed = {image.stem for image in source.images}
    for directory in sorted({image.parent for image in source.images}):
        files = list_files(_find_yolo_label_directory(directory), LABEL_SUFFIXES, False)
        files += [p for p in list_files(directory, LABEL_SUFFIXES, False) if is_area_file(p)]
        # A list may name a subset of the images. The labels of the rest are skipped.
        images = list_files(directory, IMAGE_SUFFIXES, False)
        others = {path.stem for path in images} - listed
        files = filter_label_files(list(dict.fromkeys(files)), images)
        source.labels += [path for path in files if path.stem not in others]
    return source


def _split_by_yaml(yaml_file: Path) -> dict[str, SplitFiles]:
    """Return the splits that a `data.yaml` defines."""
    settings = read_yaml(yaml_file)
    base, sources = str(settings.get("path", "")), {}
    for key, entries in settings.items():
        if (split := SPLITS.get(key.lower())) and entries and entries not in ("null", "~"):
            try:
                sources[split] = _list_yaml_split(yaml_file, base, entries)
            except InputError as error:  # Roboflow lists val and test even where it has none.
                if split == "train":
                    raise
                if split == "val":
                    sources[split] = SplitFiles(warnings=[("val split(s) not found", error)])
    return sources


def _split_by_label_paths(root: Path, files: SplitFiles) -> dict[str, SplitFiles]:
    """Split by the labels' directories or file names, such as `instances_val2017.json`."""
    stems = {image.stem.casefold() for image in files.images}
    sources: dict[str, SplitFiles] = {}
    unassigned = []
    for path in files.labels:
        if split := infer_split(path, root, use_name=path.stem.casefold() not in stems):
            sources.setdefault(split, SplitFiles()).labels.append(path)
        else:
            unassigned.append(path)
    if not sources:
        return {}
    # Label files without a split form the train split if there is none, or else are skipped.
    areas = [path for path in unassigned if is_area_file(path)]
    covered = {path.stem for source in sources.values() for path in source.labels}
    unassigned = [path for path in unassigned if path.stem not in covered and path not in areas]
    orphans = [p for p in unassigned if p.stem.casefold() in stems or p.suffix != ".txt"]
    if train := sources.get("train") or sources.get("trainval"):
        train.warnings += [("label file(s) in no split, skipped", path) for path in orphans]
    elif orphans:
        sources["train"] = SplitFiles(labels=unassigned)

    image_splits = {image: infer_split(image, root) for image in files.images}
    for split, source in sources.items():
        source.images = [image for image in files.images if image_splits[image] == split]
        included = {image.stem for image in source.images}
        # A split without images may label another's, as in "train" and "trainval".
        others = [i for i in files.images if image_splits[i] is None or not included]
        source.candidate_images = [image for image in others if image.stem not in included]
        if len(sources) == 1 and not included:
            source.images, source.candidate_images = source.candidate_images, []
        excluded = stems - {image.stem.casefold() for image in source.all_images}
        source.labels += [p for p in areas if strip_area_suffix(p.stem).casefold() not in excluded]
    return sources


def _select_images(files: SplitFiles, images: list[Path], excluded_stems: set[str]) -> SplitFiles:
    """Return the subset of `all_files` that belongs to `images`."""
    included = set(images)
    others = [image for image in files.images if image not in included]
    excluded = (excluded_stems | {image.stem for image in others}) - {i.stem for i in images}
    labels = [path for path in files.labels if path.stem not in excluded]
    return SplitFiles(images, labels, other_split_images=others)


def _split_by_lists(root: Path, files: SplitFiles) -> dict[str, SplitFiles]:
    """Split by image lists, such as `ImageSets/Main/train.txt`."""
    ancestors = files.find_label_directories(root)
    image_sets = next(filter(None, (find_child(path, ["imagesets"]) for path in ancestors)), None)
    directory = (find_child(image_sets, ["main"]) or image_sets) if image_sets else root
    lists = {
        SPLITS[path.stem.lower()]: list(read_lines(path, comment="# "))
        for path in list_files(directory, {".txt"}, recursive=False)
        if path.stem.lower() in SPLITS and path not in files.labels
    }
    stems = {key: {get_image_stem(parse_path(line)) for _, line in lists[key]} for key in lists}
    index, sources = ImageIndex(files.images if lists else []), {}
    for split, lines in lists.items():
        matches = {location: index.find(parse_path(line)) for location, line in lines}
        excluded = set().union(*stems.values()) - stems[split]
        images = list(dict.fromkeys(filter(None, matches.values())))
        sources[split] = source = _select_images(files, images, excluded)
        if files.images:
            source.warnings += [
                (_MISSING_IMAGE_WARNING, key) for key in matches if not matches[key]
            ]
    return {split: source for split, source in sources.items() if lists[split]}


def _split_by_image_paths(root: Path, files: SplitFiles) -> dict[str, SplitFiles]:
    """Split by the images' directories, for labels whose paths name no split."""
    images = defaultdict(list)
    for image in files.images:
        images[infer_split(image, root) or "train"].append(image)
    return {split: _select_images(files, paths, set()) for split, paths in images.items()}


def _split_files(root: Path) -> dict[str, SplitFiles]:
    """Return the splits of the first rule that finds any."""
    manifest = root if root.is_file() and is_ndjson(root) else None
    root = root.parent if manifest else root
    names_file = None if manifest else root if root.is_file() else find_names_file(root)
    if names_file and is_yaml(names_file) and (sources := _split_by_yaml(names_file)):
        return sources
    root = root.parent if root.is_file() else root
    files = list_dataset_files(root)
    if manifest:
        files.labels = [manifest, *filter(is_area_file, files.labels)]
    rules = (split_by_manifests, _split_by_label_paths, _split_by_lists, _split_by_image_paths)
    sources = next(filter(None, (rule(root, files) for rule in rules)), {"train": files})
    for source in sources.values():
        source.names_file = names_file or find_names_file(*source.find_label_directories(root))
        if source is not files:
            source.warnings += files.warnings
    return sources


def _subtract_val(source: SplitFiles, val: SplitFiles) -> SplitFiles:
    """Return a "trainval" split without its val subset."""
    stems = {path.stem for path in val.images}
    removed = [path for path in source.images if path.stem in stems]
    return replace(
        source,
        images=[path for path in source.images if path.stem not in stems],
        labels=[path for path in source.labels if path.stem not in stems],
        other_split_images=source.other_split_images + removed,
    )


def find_splits(root: Path) -> dict[str, SplitFiles]:
    """Find the labeled splits among "train", "val" and "test". The default split is "train".

    A test split also serves as "val" where there is no other.
    """
    if not root.exists():
        raise InputError(f"{root}: no such directory. {_EXPECTED_LAYOUT}")
    if root.is_file() and not (is_yaml(root) or is_ndjson(root)):
        raise InputError(f"{root}: is not a directory, data.yaml or .ndjson. {_EXPECTED_LAYOUT}")
    all_splits = _split_files(root)
    labeled = {split: source for split, source in all_splits.items() if source.labels}
    if not labeled:
        for table in list_files(root, {".csv"})[:1] if root.is_dir() else ():
            raise InputError(
                f"{root}: found no label files. To hold labels, {table} needs a UTF-8 header with "
                f"the columns {EXPECTED_COLUMNS}"
            )
        raise InputError(f"{root}: found no label files. {_EXPECTED_LAYOUT}")
    train, trainval, val, test = map(labeled.get, ("train", "trainval", "val", "test"))
    if trainval and not (train and val):
        train = _subtract_val(trainval, val) if val else trainval
    if train and not val and (empty := all_splits.get("val")):
        unlabeled = [("val image(s) without labels, skipped", image) for image in empty.images]
        train.warnings += empty.warnings + unlabeled
    sources = {"train": train, "val": val or test, "test": test}
    return {split: source for split, source in sources.items() if source}
