"""The directory layouts of annotation tools and benchmarks, and their splits."""

import re
from pathlib import Path

import pytest
from helpers import run_fred
from label_files import (
    BNDBOX,
    BOUNDS,
    BOX,
    CORNERS,
    CVAT_BOX,
    DOTA_LINE,
    FLAT_CORNERS,
    FRACTIONS,
    PLANE,
    RADIANS,
    SHIP,
    XML,
    YOLO_LINE,
    format_coco_json,
    format_cvat,
    format_tags,
    format_voc,
    has_warning,
    read_label_files,
    repeat_text,
    write_layout,
)

from fred.labels.dataset import checked, read_dataset, read_splits
from fred.labels.discovery import list_dataset_files
from fred.utils.errors import InputError


def get_sample_names(dataset):
    return {split: [sample.name for sample in samples] for split, samples in dataset.splits.items()}


HRSC = "<HRSC_Image><HRSC_Object>{}</HRSC_Object></HRSC_Image>".format(
    format_tags("mbox_cx mbox_cy mbox_w mbox_h mbox_ang", (80, 40, 50, 10, RADIANS))
)
HBB = " ".join(map(str, BOUNDS.ravel())) + " ship 0"
LISTS = {f"ImageSets/Main/{s}.txt": n for s, n in dict(train="a", val="b", test="c").items()}
ABC = dict(train=["a"], val=["b"], test=["c"])


# Each layout's files, in which None denotes an image, and the images of each of its splits.
LAYOUTS = {
    "hrsc2016": (
        repeat_text("HRSC2016/FullDataSet/AllImages/{}.bmp", "abc")
        | repeat_text("HRSC2016/FullDataSet/Annotations/{}.xml", "abc", HRSC)
        | repeat_text("HRSC2016/Train/AllImages/{}.bmp", "ab")
        | repeat_text("HRSC2016/Train/Segmentations/{}.png", "ab")
        | repeat_text("HRSC2016/Train/Annotations/{}.xml", "ab", HRSC)
        | {"HRSC2016/Test/AllImages/c.bmp": None, "HRSC2016/Test/Annotations/c.xml": HRSC}
        | {f"HRSC2016/{name.replace('Main/', '')}": text for name, text in LISTS.items()},
        dict(train=["a", "b"], test=["c"]),
    ),
    "trainval minus val": (
        repeat_text("FullDataSet/AllImages/{}.bmp", "ab")
        | repeat_text("FullDataSet/Annotations/{}.xml", "ab", HRSC)
        | {"ImageSets/trainval.txt": "a\nb", "ImageSets/val.txt": "b"},
        dict(train=["a"], val=["b"]),
    ),
    "dior-r": (
        repeat_text("JPEGImages-trainval/{}.jpg", "ab")
        | repeat_text("JPEGImages-test/{}.jpg", "c")
        | repeat_text("Annotations/Horizontal Bounding Boxes/{}.xml", "abc", format_voc(BNDBOX))
        | repeat_text("Annotations/Oriented Bounding Boxes/{}.xml", "abc", XML)
        | LISTS,
        ABC,
    ),
    "ssdd": (
        repeat_text("JPEGImages/{}.jpg", "ac")
        | repeat_text("Annotations/{}.xml", "ac", XML)
        | {"JPEGImages_train/a.jpg": None, "Annotations_train/a.xml": XML}
        | repeat_text("JPEGImages_{}/c.jpg", ["test", "test_inshore"])
        | repeat_text("Annotations_{}/c.xml", ["test", "test_inshore"], XML),
        dict(train=["a"], test=["c"]),
    ),
    "dota's download": (
        {"train/images/part1/images/a.png": None, "val/images/b.png": None}
        | {"test/images/c.png": None}
        | {
            "train/labelTxt-v1.0/labelTxt/a.txt": DOTA_LINE,
            "val/labelTxt-v1.0/labelTxt/b.txt": DOTA_LINE,
        }
        | {"train/labelTxt-v1.0/Train_Task2_gt/trainset_reclabelTxt/a.txt": HBB},
        dict(train=["a"], val=["b"]),
    ),
    "dronevehicle": (
        {"train/trainimg/a.jpg": None, "train/trainlabel/a.xml": XML}
        | {"train/trainimgr/a.jpg": None, "train/trainlabelr/a.xml": XML}
        | {"val/valimg/b.jpg": None, "val/vallabel/b.xml": XML},
        dict(train=["a"], val=["b"]),
    ),
    "fair1m": (
        repeat_text("train/{}/images/a.tif", ["part1", "part2"])
        | repeat_text("train/{}/labelXml/a.xml", ["part1", "part2"], XML)
        | {"validation/images/a.tif": None, "validation/labelXml/a.xml": XML},
        dict(train=["part1_images_a", "part2_images_a"], val=["a"]),
    ),
    "soda-a": (
        repeat_text("Images/{}.jpg", "abc")
        | {
            f"Annotations/{split}/{name}.json": format_coco_json(dict(poly=FLAT_CORNERS))
            | dict(images=dict(id=1, file_name=f"{name}.jpg"))
            for split, (name,) in ABC.items()
        },
        ABC,
    ),
    "several coco files a split": (
        repeat_text("images/{}.png", "abc")
        | {"north_train.json": format_coco_json(BOX, file_name="a.png")}
        | {"south_train.json": format_coco_json(BOX, file_name="b.png")}
        | {"val.json": format_coco_json(BOX, file_name="c.png")},
        dict(train=["a", "b"], val=["c"]),
    ),
    "a cvat project": (
        {"images/Train/a.png": None, "images/Validation/b.png": None}
        | {
            "annotations.xml": format_cvat(
                CVAT_BOX, extra_xml=f'<image name="b.png" subset="Validation">{CVAT_BOX}</image>'
            )
        },
        dict(train=["a"], val=["b"]),
    ),
    "lists of stale paths": (
        repeat_text("images/train/{}.png", ["a", "#1 b"])
        | repeat_text("labels/train/{}.txt", ["a", "#1 b"], f"0 {FRACTIONS}")
        | {"data.yaml": "names: [ship]\ntrain: train.txt\nval: val.txt"}
        | {"train.txt": "data/images/train/a.png", "val.txt": "D:\\mine\\#1 b.png"},
        dict(train=["a"], val=["#1 b"]),
    ),
    "names that only look like splits": (
        {"a.png": None, "test_site.json": format_coco_json(BOX)},
        dict(train=["a"]),
    ),
    "top-level files beside a split": (
        {"a.png": None, "a.txt": DOTA_LINE, "val/b.png": None, "val/b.txt": DOTA_LINE},
        dict(train=["a"], val=["b"]),
    ),
    "darknet": (
        {"obj_train_data/a.png": None, "obj_train_data/a.txt": f"0 {FRACTIONS}"}
        | {"obj.names": "ship", "train.txt": "data/obj_train_data/a.png"},
        dict(train=["a"]),
    ),
    "images with the names of notes": (
        repeat_text("{}.png", ["test", "notes", "freight_train"])
        | repeat_text("{}.txt", ["test", "notes", "freight_train"], DOTA_LINE)
        | {"readme.txt": "Hello", "runs/detect/labels/test.txt": HBB},
        dict(train=["freight_train", "notes", "test"]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_yields_expected_splits(name):
    files, expected = LAYOUTS[name]
    dataset = checked(read_dataset(write_layout(files), "all"))
    assert get_sample_names(dataset) == expected and not dataset.report.warnings
    assert all(sample.corners == pytest.approx(CORNERS[None]) for sample in dataset.samples)
    assert get_sample_names(read_dataset("data")).get("val") == expected.get(
        "val", expected.get("test")
    )


def test_dota_label_version_is_selectable():
    files = {
        "images/a.png": None,
        "labelTxt-v1.0/labelTxt/a.txt": DOTA_LINE,
        "labelTxt-v1.5/DOTA-v1.5_train/a.txt": f"{DOTA_LINE}\n{SHIP}",
        "labelTxt-v1.5/DOTA-v1.5_train_hbb/a.txt": HBB,
    }
    dataset = read_dataset(write_layout(files))
    assert len(dataset.samples[0].classes) == 1 and has_warning(dataset, "read as labelTxt-v1.0")
    newer = checked(read_splits({"train": list_dataset_files(Path("data"), "v1.5")}))
    assert len(newer.samples[0].classes) == 2


def test_split_argument_selects_and_validates_split():
    data = write_layout(LAYOUTS["dior-r"][0])
    assert get_sample_names(read_dataset(data, "test")) == dict(test=["c"])
    assert re.search(r"class +train +val +test", run_fred("check", data).out)
    Path(data, "ImageSets/Main/test.txt").unlink()
    with pytest.raises(InputError, match="no labeled test split, only train and val"):
        read_dataset(data, "test")
    assert has_warning(read_dataset(data), "1 image(s) in no labeled split")


@pytest.mark.parametrize("val", ["", PLANE])
def test_val_split_without_scorable_objects_is_dropped(val):
    dataset = read_label_files(
        {"train/a.txt": SHIP, "val/b.txt": val}, ["train/a.png", "val/b.png"]
    )
    assert list(dataset.splits) == ["train"] and has_warning(dataset, "no object to score")


@pytest.mark.parametrize(
    ("settings", "train", "val"),
    [
        ("path: /somewhere/else\ntrain: images/train\nval: images/val", "{}/train", "{}/val"),
        (
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
            "train/{}",
            "valid/{}",
        ),
        ("train: C:\\Users\\x\\set\\train\\images\nval: [valid]", "train/{}", "valid/{}"),
        ("", "train/{}", "valid/{}"),
    ],
)
def test_yolo_layout_resolves_stale_paths(settings, train, val):
    files = {
        "data.yaml": f"{settings}\nnames: [no, '007']\n",
        f"{train.format('labels')}/a.txt": YOLO_LINE.replace("0.5", "1.05"),
        f"{val.format('labels')}/a.txt": "1" + YOLO_LINE[1:],
    }
    images = [f"{train.format('images')}/{name}.png" for name in "ab"] + [
        f"{val.format('images')}/a.png"
    ]
    dataset = read_label_files(files, images)
    assert dataset.class_names == ["no", "007"]
    assert [list(sample.classes) for sample in dataset.samples] == [["no"], [], ["007"]]
    assert dataset.samples[0].corners.max() == pytest.approx(105)
    assert "treated as background" in dataset.report.format_summary()[0]


def test_val_split_that_is_the_train_split_is_not_scored():
    dataset = read_label_files(
        {"data.yaml": "train: images\nval: images\nnames: [a]", "labels/a.txt": YOLO_LINE}
    )
    assert list(dataset.splits) == ["train"]


def test_split_tiles_every_split_atomically(monkeypatch):
    data = write_layout(LAYOUTS["dior-r"][0])
    assert run_fred("split", data, "out").status == 0
    tiles = {split: [f"{name}__1__0___0"] for split, (name,) in ABC.items()}
    assert get_sample_names(read_dataset("out", "all")) == tiles

    def raise_disk_full(_):
        raise OSError("the disk is full")

    monkeypatch.setattr("fred.pipelines.split.format_dota", raise_disk_full)
    assert run_fred("split", data, "again").status == 1
    assert sorted(path.name for path in Path().iterdir()) == ["data", "out"]
