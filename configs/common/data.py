"""The datasets, and their tiling and augmentation."""

from detectron2.config import LazyCall as L

from fred.data.loader import build_train_loader
from fred.data.mapper import TileMapper
from fred.engine import loaders

data = dict(
    train="dota_v1.0_train",  # names in DatasetCatalog
    val="dota_v1.0_val",
    root=None,  # a directory in any supported format, instead of `train` and `val`
    extra_roots=None,  # more directories, whose labels are merged with those of `root`
    sam=False,  # also use SAM 2.1 for the boxes of point and line labels
    unlabeled=None,  # a directory of images that only train.teacher supervises
    val_fraction=0.2,  # of its scenes, if it has no val split
    class_field=None,  # of GIS layers and XML
    classes=None,  # the names to keep; by default all
    ignore=None,  # names of labels that mark regions as neither object nor background
    rename=None,  # such as {car: vehicle}
    scale=None,  # images are resampled by this; by default 1, or what `fred train` chooses
    tile_size=1024,
    tile_overlap=200,
    bands=None,  # such as [4, 3, 2]
    value_range=None,  # [low, high] of images that are not 8-bit; by default from the data
    gsd=None,  # meters per pixel, or [low, high]; by default from the data
    round_classes=None,  # classes labeled with axis-aligned squares; by default from the data
    heading_classes=None,  # classes whose labels start at the front; by default the catalog's
)

_loader_settings = dict(
    mapper=L(TileMapper)(
        class_names=L(loaders.load_class_names)(
            data="${data}", num_classes="${model.head.num_classes}"
        ),
        crop_size=769,
        object_crops=0.8,
        scale_range=(0.66, 1.5),
        zoom=0.0,
        rotate=True,
        flip=True,
        colour=0.3,
        grey=0.0,
    ),
    total_batch_size=8,
    num_workers="${train.fallbacks.num_workers}",  # or None, for a number that suits the cores
    repeat_threshold=0.2,
    repeat_power=0.5,
    background_share=0.1,
    mosaic_share=0.3,
    unlabeled_fraction=0.3,  # of the crops, from data.unlabeled
)

dataloader = dict(
    **_loader_settings,
    train=L(build_train_loader)(
        tiles=L(loaders.load_training_tiles)(data="${data}"),
        **{key: f"${{..{key}}}" for key in _loader_settings},
    ),
    # Only Detectron2's own scripts use these two. FRED's trainer scores as `fred evaluate` does.
    test=L(loaders.build_test_loader)(data="${data}", strides="${model.head.strides}"),
    evaluator=L(loaders.build_evaluator)(
        data="${data}",
        output_dir="${train.output_dir}",
        metric="${test.metric}",
        every_class="${test.every_class}",
    ),
)
