"""The shape formats of annotation tools and benchmarks."""

import base64
import io

import numpy as np
import pytest
from helpers import compute_corner_error, run_fred
from label_files import (
    AXIS_ALIGNED,
    BNDBOX,
    BOUNDS,
    CORNERS,
    CVAT_BOX,
    DEGREES,
    FLAT_CORNERS,
    FRACTIONS,
    NAMES,
    ORIENTED,
    ROBNDBOX,
    SHIP,
    SIZE,
    STUDIO_BOX,
    XML,
    YOLO_BOX,
    YOLO_LINE,
    format_coco_json,
    format_cvat,
    format_geojson,
    format_label_studio,
    format_labelme_json,
    format_voc,
    has_warning,
    read_label_files,
    repeat_text,
    write_layout,
)
from PIL import Image

from fred.labels.dataset import checked, read_dataset
from fred.structures.sample import LabelType
from fred.utils.errors import InputError


@pytest.mark.parametrize("format_name", ORIENTED)
def test_each_format_yields_same_corners_in_same_order(format_name):
    dataset = read_label_files(ORIENTED[format_name], size=SIZE)
    (sample,) = dataset.samples
    assert list(sample.classes) == ["ship"] and list(sample.label_types) == [LabelType.ORIENTED]
    assert sample.corners[0] == pytest.approx(CORNERS, abs=1e-6)
    assert not dataset.report.warnings


@pytest.mark.parametrize("format_name", AXIS_ALIGNED)
def test_hbbs_are_inferred_with_warning(format_name):
    dataset = read_label_files(AXIS_ALIGNED[format_name], size=SIZE)
    (sample,) = dataset.samples
    assert list(sample.label_types) == [LabelType.HBB] and sample.corners[0] == pytest.approx(
        BOUNDS
    )
    assert has_warning(dataset, "no object is rotated")


def test_zero_angle_box_is_oriented_if_others_are_rotated():
    unrotated = CVAT_BOX.replace(str(DEGREES), "0")
    dataset = read_label_files({"x.xml": format_cvat(CVAT_BOX + unrotated)}, size=SIZE)
    assert (
        list(dataset.samples[0].label_types) == [LabelType.ORIENTED] * 2
        and not dataset.report.notes
    )


def test_hbbs_and_oriented_labels_can_be_mixed():
    dataset = read_label_files({"labels/a.txt": f"0 {FRACTIONS}\n{YOLO_BOX}", **NAMES}, size=SIZE)
    assert list(dataset.samples[0].label_types) == [LabelType.ORIENTED, LabelType.HBB]
    assert "1 of the 2 labels in train are axis-aligned" in run_fred("check", "data").out


def test_many_axis_aligned_quadrilaterals_are_hbbs():
    lines = [f"{x} 5 {x + 4} 5 {x + 4} 9 {x} 9 ship 0" for x in range(0, 100, 5)]
    assert set(read_label_files({"labels/a.txt": "\n".join(lines)}).samples[0].label_types) == {
        LabelType.HBB
    }
    assert set(
        read_label_files({"labels/a.txt": "\n".join([*lines, SHIP])}).samples[0].label_types
    ) == {0}


def test_cvat_and_labelme_masks_become_rectangles():
    buffer = io.BytesIO()
    Image.fromarray(np.pad(np.full((2, 4), 255, np.uint8), ((1, 0), (1, 0)))).save(buffer, "PNG")
    mask = base64.b64encode(buffer.getvalue()).decode()
    files = {
        "labels/a.json": format_labelme_json(
            dict(shape_type="mask", points=[[10, 20], [14, 22]], mask=mask)
        ),
        "labels/x.xml": format_cvat(
            '<mask label="ship" rle="6, 4, 1, 4" left="10" top="20" width="5" height="3"/>', "b.png"
        ),
    }
    for sample in read_label_files(files, ["images/a.png", "images/b.png"], SIZE).samples:
        assert (
            compute_corner_error(sample.corners, [[[11, 21], [15, 21], [15, 23], [11, 23]]]) < 1e-6
        )


def test_custom_attributes_are_kept_in_extras():
    shape = dict(shape_type="polygon", points=CORNERS.tolist())
    files = {
        "labels/a.json": format_labelme_json(
            shape | dict(attributes=dict(flag="NO"), score=0.5), shape
        ),
        "labels/b.xml": format_voc(ROBNDBOX + "<flag>NO</flag>", ROBNDBOX),
        "labels/c.geojson": format_geojson(CORNERS, CORNERS, label=["ship"] * 2, flag=["NO", None]),
        "labels/x.json": format_coco_json(
            dict(bbox=FLAT_CORNERS, flag="NO"), dict(bbox=FLAT_CORNERS), file_name="d.png"
        ),
    }
    samples = read_label_files(files, [f"images/{name}.png" for name in "abcd"], SIZE).samples
    assert [sample.extras["flag"].tolist() for sample in samples] == [["NO", None]] * 4
    assert samples[0].extras["score"].tolist() == [0.5, None]


UCAS = np.array([*FLAT_CORNERS, -143, 59, 20, 43, 38])  # Its axis-aligned boxes fit only roughly.


def format_ucas(*rows):
    return "".join("\t".join(f"{value:e}" for value in row) + "\t\n" for row in rows)


def test_ucas_aod_classes_are_directory_names():
    directories = ["CAR", "PLANE"]
    files = repeat_text("{}/P1.png", directories) | repeat_text(
        "{}/P1.txt", directories, format_ucas(UCAS)
    )
    dataset = checked(read_dataset(write_layout(files)))
    assert [(s.name, *s.classes) for s in dataset.samples] == [(f"{f}_P1", f) for f in directories]
    assert dataset.samples[0].corners[0] == pytest.approx(CORNERS) and not dataset.report.warnings


@pytest.mark.parametrize(
    "row",
    [
        UCAS[::-1],
        np.roll(UCAS, 4),
        np.roll(UCAS, -1),
        UCAS[[1, 0, *range(2, 13)]],
        UCAS[[0, 2, 4, 6, 1, 3, 5, 7, *range(8, 13)]],
        UCAS[[1, 0, 3, 2, 5, 4, 7, 6, *range(8, 13)]],
    ],
)
def test_ucas_aod_with_reordered_columns_is_rejected(row):
    with pytest.raises(InputError, match=r"a.txt:1: .* columns are in UCAS-AOD's order"):
        read_label_files({"CAR/a.txt": format_ucas(row)}, ["CAR/a.png"], SIZE)
    assert has_warning(
        read_label_files({"CAR/a.txt": format_ucas(UCAS, UCAS, row)}, [], SIZE), "do not fit"
    )


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"data.yaml": "names:\n- #1 tank\n- b", "labels/a.txt": YOLO_LINE}, "quote names"),
        (
            {"a.xml": format_voc(BNDBOX + "<theta>30</theta>")},
            "a.xml:3: <theta> describes a rotated box",
        ),
        (
            {"a.xml": format_voc(ROBNDBOX.replace("angle", "a"))},
            "a.xml:3: <robndbox> has no <angle>",
        ),
        ({"a.xml": XML.replace(">200<", ">400<")}, "is 200 x 100 px, but its labels say 400 x 100"),
        ({"x.xml": format_cvat("", extra_xml="<track/>")}, "x.xml: holds tracks"),
        ({"x.xml": format_cvat(CVAT_BOX.replace("xtl", "x"))}, "x.xml:4: .*'xtl' is missing"),
        (
            {"a.json": format_labelme_json(dict(shape_type="cuboid", points=[]))},
            "shape 1: a 'cuboid'",
        ),
        ({"a.json": format_labelme_json(dict(points=[1, 2]))}, "shape 1: is not a labelme shape"),
        ({"x.json": format_label_studio(STUDIO_BOX)}, "task 7, region 1: the object has no class"),
        ({"x.json": format_label_studio(STUDIO_BOX, annotations=[])}, "no image has labels"),
    ],
)
def test_ambiguous_or_unsupported_labels_are_rejected(files, cause):
    with pytest.raises(InputError, match=cause):
        read_label_files(files, size=SIZE)


def test_rare_size_mismatch_skips_only_that_image():
    names = [f"n{number}" for number in range(60)]
    files = repeat_text("{}.png", names) | repeat_text("{}.xml", names, XML)
    dataset = checked(read_dataset(write_layout(files | {"n7.xml": XML.replace(">200<", ">400<")})))
    assert len(dataset.samples) == 59 and has_warning(dataset, "n7.png")
