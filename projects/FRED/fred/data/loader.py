"""The training loader."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.data import DatasetFromList, build_detection_train_loader
from detectron2.data.build import worker_init_reset_seed
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.utils import comm
from torch.utils.data import DataLoader

from fred.structures.sample import TRUNCATED, Sample
from fred.utils.errors import InputError

from .mapper import TileMapper
from .mosaic import MosaicMapper
from .packing import pack_batch, unpack_batch


def compute_repeat_factors(
    tiles: Sequence[Sample], threshold: float, max_background_fraction: float, power: float = 0.5
) -> np.ndarray:
    """Return the (T,) expected number of times that each tile is sampled in an epoch.

    Args:
        threshold: a class in a smaller fraction of the tiles is repeated (Gupta et al., 2019).
        max_background_fraction: the limit for tiles without objects in an epoch.
        power: the exponent. At 1, all classes below `threshold` are sampled equally often.
    """
    tile_classes = [set(tile.classes[tile.difficulty != TRUNCATED]) for tile in tiles]
    counts = Counter(name for names in tile_classes for name in names)
    is_labeled = np.array([bool(names) for names in tile_classes])
    if not is_labeled.any():
        raise InputError("the train split has no untruncated object")
    repeats = {k: max(threshold * is_labeled.sum() / n, 1) ** power for k, n in counts.items()}
    factors = np.array([max((repeats[k] for k in names), default=0.0) for names in tile_classes])
    background_count = factors.sum() * max_background_fraction / (1 - max_background_fraction)
    factors[~is_labeled] = min(background_count / max((~is_labeled).sum(), 1), 1)
    return factors


def _init_worker(worker_id: int) -> None:
    worker_init_reset_seed(worker_id)
    cv2.setNumThreads(0)  # Each worker uses one core.


class _PackedLoader:
    """A loader with workers, which send each batch as one block of shared memory."""

    def __init__(self, loader: DataLoader) -> None:
        loader.collate_fn, loader.worker_init_fn = pack_batch, _init_worker
        loader.pin_memory = torch.cuda.is_initialized()  # True if the model is on a GPU.
        # Python 3.14's default, forkserver, imports the main script and PyTorch again, and its
        # workers inherit neither the signal mask nor classes that are defined in a script.
        if sys.platform == "linux":
            loader.multiprocessing_context = "fork"
        self.loader = loader

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        return map(unpack_batch, self.loader)


def build_train_loader(
    tiles: Sequence[Sample],
    *,
    mapper: TileMapper,
    total_batch_size: int,
    num_workers: int,
    repeat_threshold: float,
    background_share: float,
    mosaic_share: float = 0.0,
    repeat_power: float = 0.5,
    unlabeled_fraction: float = 0.0,
) -> Iterable[list[dict[str, Any]]]:
    """Build an infinite loader of this rank's shard of each batch. Mosaics require a crop size.

    Args:
        unlabeled_fraction: of the crops, from the tiles in which no class is labeled, if any.
    """
    if total_batch_size % comm.get_world_size():
        raise InputError(
            f"dataloader.total_batch_size ({total_batch_size}) must be a multiple of the number "
            f"of ranks ({comm.get_world_size()})"
        )
    is_unlabeled = np.array([tile.is_unlabeled(mapper.class_names) for tile in tiles])
    labeled, factors = list(itertools.compress(tiles, ~is_unlabeled)), np.zeros(len(tiles))
    factors[~is_unlabeled] = compute_repeat_factors(
        labeled, repeat_threshold, background_share, repeat_power
    )
    unlabeled_count = factors.sum() * unlabeled_fraction / (1 - unlabeled_fraction)
    factors[is_unlabeled] = unlabeled_count / max(is_unlabeled.sum(), 1)
    use_mosaics = mosaic_share and mapper.crop_size
    loader = build_detection_train_loader(
        DatasetFromList(list(tiles), copy=False, serialize=False),
        mapper=MosaicMapper(mapper, tiles, factors, mosaic_share) if use_mosaics else mapper,
        sampler=RepeatFactorTrainingSampler(torch.from_numpy(factors)),
        total_batch_size=total_batch_size,
        aspect_ratio_grouping=False,
        num_workers=num_workers,
    )
    return _PackedLoader(loader) if num_workers else loader
