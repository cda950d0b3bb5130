"""Tiles for training, and their augmentation."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from detectron2.data import DatasetCatalog, MetadataCatalog
from helpers import compute_corner_error, make_image, run_fred, run_python
from PIL import Image

from fred.data.catalog import get_samples, register_dataset
from fred.data.loader import compute_repeat_factors
from fred.data.mapper import TileMapper
from fred.data.mosaic import MosaicMapper
from fred.geometry import boxes_to_corners
from fred.imagery.windows import plan_devkit_windows, plan_symmetric_spans
from fred.labels.dataset import checked, read_dataset
from fred.labels.tiling import crop_objects
from fred.structures.sample import TRUNCATED, Sample
from fred.utils.errors import InputError


def make_hbb_sample(*bounds, image=None, size=(200, 200), names=None):
    corners = np.array([shapely.box(*b).exterior.coords[:4] for b in bounds]).reshape(-1, 4, 2)
    names = np.array(names or ["a"] * len(bounds), object)
    return Sample("s", image, corners, names, np.zeros(len(bounds), int), names, size)


def test_windows_match_dota_devkit():
    assert [w.left for w in plan_devkit_windows((2500, 600), 1024, 200)] == [0, 824, 1476]
    assert plan_devkit_windows((1024, 600), 1024, 200) == [(0, 0, 1024, 600)]
    assert [w.top for w in plan_devkit_windows((10, 1848), 1024, 200)] == [0, 824]


@pytest.mark.parametrize(
    ("tile", "overlap", "stride"),
    [(512, 128, 32), (512, 170, 128), (1024, 200, 64), (100, 30, 128)],
)
def test_symmetric_spans_cover_overlap_and_mirror(tile, overlap, stride):
    for length in range(1, 4000):
        spans = plan_symmetric_spans(length, tile, overlap, stride)
        assert spans == [(length - end, length - start) for start, end in reversed(spans)]
        assert spans[0][0] <= 0 and len({end - start for start, end in spans}) == 1
        assert spans[0][1] - spans[0][0] <= max(tile, 3 * stride) + 1
        for (first, end), (start, _) in itertools.pairwise(spans):
            assert end - start >= overlap and (start - first) % stride == 0


def test_cropped_object_is_unclipped_or_marked_truncated():
    objects = make_hbb_sample(
        (10, 10, 30, 20), (84, 10, 104, 20), (90, 40, 130, 50), (150, 0, 160, 9)
    )
    cropped = crop_objects(objects, shapely.box(0, 0, 100, 100))
    assert (
        cropped.difficulty.tolist() == [0, 0, TRUNCATED] and objects.difficulty.tolist() == [0] * 4
    )
    assert (
        compute_corner_error(
            cropped.corners,
            make_hbb_sample((10, 10, 30, 20), (84, 10, 104, 20), (90, 40, 100, 50)).corners,
        )
        < 1e-9
    )


@pytest.mark.parametrize("crop_size", [None, 65, 129])
def test_augmented_boxes_align_with_pixels(crop_size):
    pixels = np.zeros((200, 200, 3), np.uint8)
    pixels[90:106, 70:110] = 255
    Image.fromarray(pixels).save("a.png")
    mapper = TileMapper(
        class_names=["a"],
        crop_size=crop_size,
        object_crops=1,
        scale_range=(0.7, 1.3),
        rotate=True,
        flip=True,
    )
    for _ in range(20):
        item = mapper(make_hbb_sample((70, 90, 110, 106), image=Path("a.png")))
        (box,), image = item["instances"].gt_boxes.tensor, item["image"][0].numpy()
        y, x = np.mgrid[: image.shape[0], : image.shape[1]] + 0.5
        near = shapely.contains_xy(shapely.Polygon(boxes_to_corners(box).numpy()).buffer(2), x, y)
        weights = image * near / 255
        assert not item["instances"].gt_ignored.any()
        assert [np.average(x, weights=weights), np.average(y, weights=weights)] == pytest.approx(
            box[:2].tolist(), abs=0.25
        )
        assert weights.sum() == pytest.approx(box[2:4].prod().item(), rel=0.04)


@pytest.mark.parametrize("size", [128, 129])
def test_mosaic_boxes_align_with_source_tile_pixels(size):
    tiles = []
    for band, name in enumerate("abc"):
        pixels = np.zeros((200, 200, 3), np.uint8)
        pixels[90:106, 85:115, band] = 255
        Image.fromarray(pixels).save(f"{name}.png")
        tiles.append(make_hbb_sample((85, 90, 115, 106), names=[name], image=Path(f"{name}.png")))
    mapper = TileMapper(class_names="abc", crop_size=size, object_crops=1, rotate=True)
    y, x = np.mgrid[:size, :size] + 0.5
    for _ in range(5):
        item = MosaicMapper(mapper, tiles, np.array([0, 1.0, 0]), probability=1)(tiles[2])
        objects = item["instances"]
        assert objects.image_size == (size, size) and objects.gt_classes.tolist() == [2, 1, 1, 1]
        for box, band in zip(objects.gt_boxes.tensor, objects.gt_classes, strict=True):
            inside = shapely.contains_xy(shapely.Polygon(boxes_to_corners(box).numpy()), x, y)
            assert item["image"][band].numpy()[inside].mean() > 235
    assert len(MosaicMapper(mapper, tiles, np.ones(3), probability=0)(tiles[0])["instances"]) == 1


def test_object_truncated_by_crop_is_ignored():
    Image.new("RGB", (200, 200)).save("a.png")
    item = TileMapper(class_names=["a"], crop_size=33, object_crops=1)(
        make_hbb_sample((10, 90, 190, 110), image=Path("a.png"))
    )
    assert item["instances"].gt_ignored.tolist() == [True]


def test_repeat_factors_oversample_rare_classes_and_limit_background():
    tiles = (
        [make_hbb_sample((0, 0, 9, 9))] * 99
        + [make_hbb_sample((0, 0, 9, 9), names=["b"])]
        + [make_hbb_sample()] * 400
    )
    factors = compute_repeat_factors(tiles, 0.09, 0.1)
    assert factors[[0, 99]] == pytest.approx([1, 3])
    assert compute_repeat_factors(tiles, 0.09, 0.1, power=1)[[0, 99]] == pytest.approx([1, 9])
    assert factors[100:].sum() / factors.sum() == pytest.approx(0.1)


@pytest.mark.parametrize("name", ["0001.jpg", "a.b__c.JPG", "two words.png"])
def test_split_writes_dota_devkit_tiles(name):
    Path("in").mkdir()
    image = Path("in", name)
    Image.fromarray(make_image((300, 150))).save(image)
    image.with_suffix(".txt").write_text("gsd:0.5\n210 20 250 20 250 40 210 40 ship 0\n")
    assert (
        run_fred(
            "split", "in", "out", "--tile-size", 200, "--overlap", 50, "--scales", "1,0.5"
        ).status
        == 0
    )
    tiles = {
        sample.name.removeprefix(image.stem): sample
        for sample in checked(read_dataset("out")).samples
    }
    assert {key: len(tile.classes) for key, tile in tiles.items()} == {
        "__1__0___0": 0,
        "__1__100___0": 1,
        "__0.5__0___0": 1,
    }
    assert (
        tiles["__1__100___0"].corners[0, 0].tolist() == [110, 20] and tiles["__0.5__0___0"].gsd == 1
    )
    pixels = np.array(Image.open(tiles["__1__100___0"].image))
    assert pixels.shape == (200, 200, 3) and not pixels[150:].any()
    assert np.array_equal(pixels[:150], np.array(Image.open(image))[:, 100:])
    assert "not an empty directory" in run_fred("split", "in", "out").err


def test_heading_follows_rotation_and_flip():
    pixels = np.zeros((200, 200, 3), np.uint8)
    pixels[90:106, 102:110] = 255  # the bow, at the right end
    Image.fromarray(pixels).save("a.png")
    ship = Sample("s", Path("a.png"), size=(200, 200), classes=np.array(["a"], object),
                  corners=np.array([[[110.0, 90], [110, 106], [70, 106], [70, 90]]]))  # fmt: skip
    mapper = TileMapper(class_names=["a"], crop_size=65, object_crops=1, rotate=True, flip=True)
    for _ in range(20):
        item = mapper(ship)
        (corners,) = item["instances"].gt_corners.numpy()
        x, y = (0.9 * corners[:2].mean(0) + 0.1 * corners[2:].mean(0)).astype(int)
        assert item["image"][0, y, x] == 255


def test_user_registered_dataset_keeps_name_extras_and_hbbs():
    Image.new("RGB", (200, 200)).save("a.png")
    script = """
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
objects = [dict(bbox=[9, 9, 30, 8], bbox_mode=BoxMode.XYWH_ABS, category_id=0, tonnes=7),
           dict(bbox=[90, 90, 30, 8, 20], bbox_mode=BoxMode.XYWHA_ABS, category_id=0)]
record = dict(file_name="a.png", image_id=1, width=200, height=200, annotations=objects)
DatasetCatalog.register("dota_v1.0_train", lambda: [record])
MetadataCatalog.get("dota_v1.0_train").thing_classes = ["custom"]

from fred.data.cache import build_cached_tiles
from fred.data.catalog import get_samples
from fred.data.mapper import TileMapper
from fred.structures.model_info import ModelInfo

class Mapper(TileMapper):
    def make_instances(self, objects):
        instances = super().make_instances(objects)
        instances.tonnes = objects.extras["tonnes"].tolist()
        return instances

samples, names = get_samples("dota_v1.0_train")
(tile,) = build_cached_tiles(samples, ModelInfo(names))
instances = Mapper(class_names=names, crop_size=None)(tile)["instances"]
print(names, instances.tonnes, instances.gt_kinds.tolist())
"""
    result = run_python("-c", script)
    assert result.out.strip() == "['custom'] [7, None] [2, 0]", result.err


def test_dota_is_in_the_catalog(scenes, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", "store")
    with pytest.raises(InputError, match="store/dota_v1.5/train/labelTxt"):
        DatasetCatalog.get("dota_v1.5_train")
    root = Path(shutil.copytree(scenes, "store/dota_v1.5"))
    shutil.copytree(root / "val/images", root / "test/images")
    for path in root.glob("*/labelTxt/*"):
        path.write_text(path.read_text().replace("vehicle", "small-vehicle"))
    sizes = [
        len(DatasetCatalog.get(f"dota_v1.5_{split}"))
        for split in ("train", "val", "trainval", "test")
    ]
    assert sizes == [6, 2, 8, 2]
    assert [len(MetadataCatalog.get(f"dota_v{v}_test").thing_classes) for v in (1.0, 1.5, 2.0)] == [
        15,
        16,
        18,
    ]


def test_register_dataset_accepts_any_directory(scenes):
    assert register_dataset("custom", scenes) == ["custom_train", "custom_val"]
    assert register_dataset("one", scenes / "val") == ["one"]
    samples, names = get_samples("one")
    assert names == ["plane", "ship", "vehicle"]
    boxes = np.array([entry["bbox"] for entry in DatasetCatalog.get("one")[0]["annotations"]])
    assert np.abs(boxes[:, :2] - samples[0].corners.mean(1)).max() < 0.02
