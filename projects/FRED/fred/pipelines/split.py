"""`fred split`: a dataset as the DOTA devkit's tiles."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from fred.imagery.images import choose_scaling
from fred.imagery.normalization import describe_range
from fred.labels.dataset import Dataset, require_boxes
from fred.labels.tiling import MAX_SPLIT_SCALE, plan_tiles, write_tiles
from fred.labels.writing import format_dota, format_unlabeled_list
from fred.structures.pixel_scaling import Bands
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_directory, write_text

logger = logging.getLogger(__name__)


def split_dataset(
    dataset: Dataset,
    directory: Path,
    *,
    tile_size: int = 1024,
    overlap: int = 200,
    scales: Sequence[float] = (1.0,),
    bands: Bands = None,
) -> None:
    """Write `images/` and `labelTxt/`, in a subdirectory for each split if there are several.

    `directory` must be new or empty, and is written atomically.
    """
    if not all(0 < scale <= MAX_SPLIT_SCALE for scale in scales):
        raise InputError(f"scales must be in (0, {MAX_SPLIT_SCALE}], got {list(scales)}")
    require_boxes(dataset.samples, "DOTA's format")
    scaling = choose_scaling([str(sample.image) for sample in dataset.samples], bands)
    if scaling.channels != 3:
        raise InputError(
            f"tiles are saved as RGB images, so choose one band or three, not {scaling.channels}; "
            "`fred train` accepts more bands, and tiles images itself"
        )
    if scaling.value_range:
        logger.info(f"Tiles are 8-bit: {describe_range(scaling.value_range)} becomes 0 to 255")
    tile_count = 0
    with create_atomic_directory(directory) as staging_directory:
        for split, samples in dataset.splits.items():
            root = staging_directory / split if len(dataset.splits) > 1 else staging_directory
            tiles = []
            for sample, scale in itertools.product(samples, dict.fromkeys(scales)):
                for tile in plan_tiles(sample, tile_size, overlap, scale, scaling):
                    tile.name += f"__{scale:g}__{tile.window.left}___{tile.window.top}"
                    tile.image = root / "images" / f"{tile.name}.png"
                    tiles.append(tile)
            write_tiles(tiles, pad_to=tile_size)
            for tile in tiles:
                write_text(root / "labelTxt" / f"{tile.name}.txt", format_dota(tile))
                if tile.unlabeled_classes:
                    name, text = format_unlabeled_list(tile)
                    write_text(root / name, text)
            tile_count += len(tiles)
    logger.info(f"{tile_count:,} tiles from {len(dataset.samples):,} scene(s) are in {directory}")
