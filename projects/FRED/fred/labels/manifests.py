"""Local images and splits of an Ultralytics NDJSON dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from fred.imagery.listing import IMAGE_SUFFIXES, list_files
from fred.labels.formats.ndjson import ImageRecord, Manifest, is_ndjson, read_manifest
from fred.utils.errors import InputError

from .discovery import SPLITS, SplitFiles
from .image_index import ImageIndex, parse_path


def match_records(
    manifest: Manifest, index: ImageIndex
) -> Iterator[tuple[ImageRecord, Path | None]]:
    """Yield each record with its local image, or with None if there is none."""
    name_counts = Counter(record.file_name for record in manifest.records)
    for record in manifest.records:
        if record.split not in SPLITS:
            raise InputError(
                f"{record.source_location}: split is {record.split!r}, expected train, val or test"
            )
        image = index.find("images" / Path(record.split) / parse_path(record.file_name))
        if image and name_counts[record.file_name] > 1:
            # Splits may reuse a file name, so an image in another split's directory does not match.
            splits = [SPLITS[part.lower()] for part in image.parts[-3:] if part.lower() in SPLITS]
            image = None if splits and splits[-1] != SPLITS[record.split] else image
        yield record, image


def split_by_manifests(root: Path, files: SplitFiles) -> dict[str, SplitFiles]:
    """Divide `files` into the splits that the records of their NDJSON files name."""
    manifests = list(filter(None, map(read_manifest, filter(is_ndjson, files.labels))))
    all_images: dict[Path, None] = {}
    split_images: dict[str, dict[Path, None]] = defaultdict(dict)
    for manifest in manifests:
        directory = manifest.path.parent / parse_path(manifest.image_root) / "images"
        candidates = list_files(directory, IMAGE_SUFFIXES) or files.images
        all_images |= dict.fromkeys(candidates)
        for record, image in match_records(manifest, ImageIndex(candidates)):
            split_images[SPLITS[record.split]] |= {image: None} if image else {}
    return {
        split: SplitFiles(
            list(images),
            files.labels,
            other_split_images=[image for image in all_images if image not in images],
            manifest_split=split,
        )
        for split, images in split_images.items()
    }
