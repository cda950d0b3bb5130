"""Loads the train and val splits that a config's `data` node specifies."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from fred.config.loading import get_overrides
from fred.config.validation import READER_KEYS
from fred.data.catalog import get_samples, register_samples
from fred.labels.dataset import Dataset
from fred.labels.merging import read_datasets
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .point_labels import prepare_splits

logger = logging.getLogger(__name__)

_DIRECTORY_VAL_NAME = "data_root_val"


class DirectorySplit:
    """A split of `data.root`. It is not a dataclass, so that a config can hold it unconverted."""

    def __init__(self, samples: list[Sample], class_names: list[str]) -> None:
        self.samples, self.class_names = samples, class_names


type Split = DirectorySplit | str  # A string is a name in `DatasetCatalog`.


class Splits(NamedTuple):
    train: Split | None
    val: Split | None


def load_samples(split: Split) -> tuple[list[Sample], list[str]]:
    """Return the samples and class names of a split."""
    return get_samples(split) if isinstance(split, str) else (split.samples, split.class_names)


def register_split(split: Split) -> str:
    """Return a val split's name in `DatasetCatalog`, and register it if it is a directory's."""
    if isinstance(split, str):
        return split
    register_samples(_DIRECTORY_VAL_NAME, split.samples, split.class_names)
    return _DIRECTORY_VAL_NAME


def _to_strings(value: Any) -> Any:
    """Convert class names to strings, because YAML parses a class named 7 as a number."""
    if isinstance(value, dict):
        return {str(old): str(new) for old, new in value.items()}
    return list(map(str, value)) if isinstance(value, list) else str(value)


def read_data_root(cfg: DictConfig, run_directory: Path | None = None) -> Dataset:
    """Read and validate `data.root`, give its points boxes, and hold out a val split if needed."""
    data: Any = OmegaConf.to_container(cfg.data, resolve=True)
    options = {key: _to_strings(data[key]) for key in READER_KEYS if data[key] is not None}
    for key in options.keys() & {"classes", "ignore"}:
        options[key] = options[key].split(",") if isinstance(options[key], str) else options[key]
    if "rename" in options and not isinstance(options["rename"], dict):
        raise InputError(f"data.rename must be a mapping such as {{a: b}}, got {data['rename']!r}")
    dataset = read_datasets(
        list(map(str, [data["root"], *(data.get("extra_roots") or ())])), **options
    )
    if "val" in dataset.splits and "data.val_fraction" in get_overrides(cfg):
        logger.warning("data.val_fraction is not used, because data.root has a val split")
    return prepare_splits(dataset, cfg, run_directory)


def get_splits(cfg: DictConfig, dataset: Dataset | None = None) -> Splits:
    """Return the splits of `cfg`. `dataset` is the result of `read_data_root`, if available."""
    if not cfg.data.root:
        return Splits(cfg.data.train, cfg.data.val or None)
    output_directory = OmegaConf.select(cfg, "train.output_dir")
    dataset = dataset or read_data_root(cfg, output_directory and Path(output_directory))
    sizes = ", ".join(f"{len(samples)} {name}" for name, samples in dataset.splits.items())
    class_names = dataset.class_names
    logger.info(f"Data: {dataset.format} labels; {sizes} images; {len(class_names)} class(es)")
    splits = {name: DirectorySplit(part, class_names) for name, part in dataset.splits.items()}
    if "val" not in splits:
        logger.warning("No scene is held out, so the model will not be scored")
    return Splits(splits.get("train"), splits.get("val"))
