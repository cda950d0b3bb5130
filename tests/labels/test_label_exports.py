"""The exports of Label Studio and Ultralytics."""

import json
from pathlib import Path

import pytest
from label_files import (
    BOUNDS,
    CORNERS,
    SIZE,
    STUDIO_BOX,
    format_label_studio,
    has_warning,
    read_label_files,
    write_dataset_directory,
)

from fred.labels.dataset import checked, read_dataset
from fred.utils.errors import InputError

SHIP_REGION = STUDIO_BOX | dict(rectanglelabels=["ship"])
ORIGINAL_SIZE = dict(original_width=200, original_height=100)
OBB = (CORNERS / SIZE).ravel().tolist()


def build_min_record(annotation_id, day, **control_tags):
    regions = {tag: [v | ORIGINAL_SIZE for v in values] for tag, values in control_tags.items()}
    metadata = dict(annotator=1, annotation_id=annotation_id, updated_at=f"2026-03-0{day}T10:00Z")
    return dict(id=1, image="/data/upload/3/1f2e3d4c-a.png") | regions | metadata


@pytest.mark.parametrize("step", [1, -1])
def test_json_min_uses_the_latest_annotation(step):
    records = [
        build_min_record(1, 2, label=[SHIP_REGION]),
        build_min_record(2, 1, label=[SHIP_REGION | dict(x=5)] * 2),
    ]
    dataset = read_label_files({"x.json": records[::step]}, size=SIZE)
    assert dataset.samples[0].corners == pytest.approx(CORNERS[None])
    assert has_warning(dataset, "more than once")


def test_json_min_merges_the_control_tags_of_a_region():
    record = build_min_record(
        1,
        1,
        hull=[STUDIO_BOX | dict(taxonomy=[["metal", "steel"]])],
        label=[SHIP_REGION | dict(x=5), SHIP_REGION],
    )
    (sample,) = read_label_files({"x.json": [record]}, size=SIZE).samples
    assert list(sample.classes) == ["ship"] * 2 and sample.corners[0] == pytest.approx(CORNERS)
    assert sample.extras["taxonomy"].tolist() == [[["metal", "steel"]], None]


def test_region_with_two_taxonomy_leaves_is_rejected():
    taxonomy = dict(taxonomy=[["vessel", "ship"], ["vessel", "barge"]])
    with pytest.raises(InputError, match="more than one class: ship, barge"):
        read_label_files({"x.json": format_label_studio(STUDIO_BOX, taxonomy)}, size=SIZE)


@pytest.mark.parametrize(
    ("name", "upload_name"),
    [("North lot (2)", "North_lot_2"), ("café #1", "caf%C3%A9_1"), ("café", "cafe")],
)
def test_renamed_upload_matches_its_image(name, upload_name):
    task = format_label_studio(SHIP_REGION, image=f"/data/upload/3/1f2e3d41-{upload_name}.png")
    (sample,) = read_label_files({"x.json": task}, [f"images/{name}.png"], SIZE).samples
    assert sample.name == name and len(sample.classes) == 1


def test_ambiguous_upload_name_is_rejected():
    task = format_label_studio(SHIP_REGION, image="/data/upload/3/1f2e3d41-a_b.png")
    with pytest.raises(InputError, match=r"matches both .*a b.png and .*a_b.png"):
        read_label_files({"x.json": task}, ["images/a b.png", "images/a_b.png"], SIZE)


def format_ndjson(*records, **header):
    header = dict(type="dataset", task="obb", class_names={"0": "ship", "1": "car"}) | header
    defaults = dict(type="image", file="a.png", width=200, height=100, split="train")
    return "".join(f"{json.dumps(line)}\n" for line in [header, *(defaults | r for r in records)])


def get_classes(dataset):
    return {
        split: {sample.name: list(sample.classes) for sample in samples}
        for split, samples in dataset.splits.items()
    }


RECORDS = [
    dict(annotations=dict(obb=[[0, *OBB]]), url="https://example.invalid/a.png?signature=secret"),
    dict(file="b.png", split="val", annotations=dict(obb=[[1, *OBB]])),
    dict(file="c.png", width=None, height=None),
]


@pytest.mark.parametrize("root", ["data", "data/set.ndjson"])
@pytest.mark.parametrize(
    ("pattern", "header"),
    [
        ("images/{split}/{name}.png", {}),
        ("{split}/images/{name}.png", {}),
        ("{name}.png", dict(path="/another/machine")),
        ("../local/images/{split}/{name}.png", dict(path="../local")),
    ],
)
def test_ndjson_with_local_images(pattern, header, root):
    Path("data").mkdir()
    splits = dict(a="train", b="val", c="train")
    images = [pattern.format(name=name, split=split) for name, split in splits.items()]
    write_dataset_directory({"set.ndjson": format_ndjson(*RECORDS, **header)}, images, SIZE)
    dataset = checked(read_dataset(root))
    assert get_classes(dataset) == dict(train=dict(a=["ship"], c=[]), val=dict(b=["car"]))
    assert dataset.class_names == ["ship", "car"] and not dataset.report.warnings
    assert dataset.samples[0].corners == pytest.approx(CORNERS[None])


@pytest.mark.parametrize(
    ("task", "annotations", "expected"),
    [
        ("detect", dict(boxes=[[0, 0.4, 0.4, 0.23, 0.38]]), BOUNDS),
        ("pose", dict(pose=[[0, 0.4, 0.4, 0.23, 0.38, 0.4, 0.4, 0.5, 0.5]]), BOUNDS),
        ("segment", dict(boxes=[[0, 0.4, 0.4, 0.23, 0.38]], segments=[[0, *OBB]]), CORNERS),
    ],
)
def test_ndjson_task_selects_annotation_key(task, annotations, expected):
    text = format_ndjson(dict(annotations=annotations), task=task)
    assert read_label_files({"x.ndjson": text}, size=SIZE).samples[0].corners == pytest.approx(
        expected[None]
    )


def test_ndjson_splits_may_reuse_a_file_name():
    files = {"x.ndjson": format_ndjson(RECORDS[0], RECORDS[1] | dict(file="a.png"))}
    dataset = read_label_files(files, ["images/val/a.png"], SIZE)
    assert get_classes(dataset) == dict(val=dict(a=["car"])) and has_warning(dataset, "x.ndjson:2")
    dataset = read_label_files(files, ["images/train/a.png"], SIZE)
    assert get_classes(dataset) == dict(train=dict(a=["ship"]), val=dict(a=["car"]))


def test_ndjson_without_images_scores_detections_but_does_not_train():
    data = write_dataset_directory({"x.ndjson": format_ndjson(*RECORDS)}, [])
    assert get_classes(read_dataset(data, "val", labels_only=True)) == dict(val=dict(b=["car"]))
    with pytest.raises(InputError, match="URLs are not downloaded") as error:
        checked(read_dataset(data))
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_ndjson({}) + "{", "x.ndjson:3: is not valid JSON"),
        (format_ndjson({}) + "[]", "x.ndjson:3: is not an Ultralytics image record"),
        (format_ndjson({}, task="classify"), "x.ndjson:1: task is 'classify'"),
        (format_ndjson(dict(split="dev")), "x.ndjson:2: split is 'dev'"),
        (format_ndjson(dict(annotations=dict(obb=[[2, *OBB]]))), "2, object 1: unknown class 2"),
        (format_ndjson(dict(annotations=dict(obb=[[]]))), "2, object 1: is not a list"),
        (format_ndjson(dict(annotations=dict(cuboids=[[0]]))), "2: annotations has 'cuboids'"),
        ('{"data_row": {}}', "x.ndjson:1: is not the"),
    ],
)
def test_invalid_ndjson_error_includes_line_number(text, cause):
    with pytest.raises(InputError, match=cause):
        read_label_files({"x.ndjson": text}, size=SIZE)
