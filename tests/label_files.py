"""Minimal label files of each tool and benchmark, written from the formats' specifications."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image

from fred.labels.dataset import checked, read_dataset

SIZE = 200, 100
SHIP, PLANE = "10 10 50 12 49 30 9 28 ship 0", "60 60 90 60 90 80 60 80 plane 1"
YOLO_LINE = "0 0.1 0.1 0.5 0.1 0.5 0.3 0.1 0.3"

# One ship: 50 x 10 px about (80, 40), rotated clockwise by the angle of a 3-4-5 triangle.
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
CORNERS = np.array([[63, 21], [103, 51], [97, 59], [57, 29]], float)
FLAT_CORNERS = CORNERS.ravel().tolist()
BOUNDS = np.array([[57, 21], [103, 21], [103, 59], [57, 59]], float)
DOTA_LINE = " ".join(map(str, FLAT_CORNERS)) + " ship 0"


def write_dataset_directory(files, images=("images/a.png",), size=(100, 100)):
    for name in images:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size).save(Path("data", name), "PNG")
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        text = text if isinstance(text, bytes | str) else json.dumps(text, indent=1)
        Path("data", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path("data")


def read_label_files(files, images=("images/a.png",), size=(100, 100), **options):
    return checked(read_dataset(write_dataset_directory(files, images, size), **options))


def format_tags(names, values):
    return "".join(f"<{n}>{v}</{n}>" for n, v in zip(names.split(), values, strict=True))


def format_voc(*objects, head="", name="<name>ship</name>"):
    size = f"<size>{format_tags('width height', SIZE)}</size>"
    body = "".join(f"<object>{name}{entry}</object>\n" for entry in objects)
    return f"<annotation>\n{head}{size}\n{body}</annotation>\n"


def format_cvat(shapes, name="a.png", extra_xml=""):
    image = f'<image id="0" name="{name}" width="200" height="100">\n{shapes}\n</image>'
    return f"<annotations>\n<version>1.1</version>\n{image}{extra_xml}\n</annotations>\n"


def format_coco_json(*annotations, file_name="elsewhere\\a.png", **image):
    return dict(
        images=[dict(id=1, file_name=file_name, **image)],
        categories=[dict(id=4, name="ship"), dict(id=9, name="ignore")],
        annotations=[dict(id=n, image_id=1, category_id=4) | a for n, a in enumerate(annotations)],
    )


def format_labelme_json(*shapes):
    shapes = [dict(label="ship", group_id=None, flags={}) | shape for shape in shapes]
    return dict(shapes=shapes, imagePath="..\\a.png", imageWidth=200, imageHeight=100)


def format_label_studio(*values, image="/data/upload/1/0a1b2c3d-a.png", **task):
    results = [dict(id="r", original_width=200, original_height=100, value=v) for v in values]
    return [dict(id=7, data=dict(image=image), annotations=[dict(result=results)]) | task]


def format_geojson(*rings, **fields):
    features = [
        dict(
            type="Feature",
            properties={key: values[n] for key, values in fields.items()},
            geometry=dict(type="Polygon", coordinates=[[*ring.tolist(), ring[0].tolist()]]),
        )
        for n, ring in enumerate(rings)
    ]
    return dict(type="FeatureCollection", features=features)


BNDBOX = f"<bndbox>{format_tags('xmin ymin xmax ymax', (57, 21, 103, 59))}</bndbox>"
ROBNDBOX = f"<robndbox>{format_tags('cx cy w h angle', (80, 40, 50, 10, RADIANS))}</robndbox>"
NUMBERED_CORNERS = format_tags("x1 y1 x2 y2 x3 y3 x4 y4", FLAT_CORNERS)
NAMED_CORNERS = format_tags(
    "x_left_top y_left_top x_right_top y_right_top "
    "x_right_bottom y_right_bottom x_left_bottom y_left_bottom",
    FLAT_CORNERS,
)
POINTS = [f"{x},{y}" for x, y in CORNERS]
CVAT_BOX = f'<box label="ship" xtl="55" ytl="35" xbr="105" ybr="45" rotation="{DEGREES}"/>'
STUDIO_BOX = dict(x=31.5, y=21, width=25, height=10, rotation=DEGREES)
FRACTIONS = " ".join(map(str, (CORNERS / SIZE).ravel()))
NAMES = {"classes.txt": "ship\n"}

# The same ship in each format, as the label files of images/a.png.
ORIENTED = {
    "dota": {"labels/a.txt": DOTA_LINE, "data.yaml": "names: [ship]"},
    "yolo in dota's directory": {"labelTxt/a.txt": f"0 {FRACTIONS}", **NAMES},
    "rolabelimg with both boxes": {"labels/a.xml": format_voc(BNDBOX + ROBNDBOX)},
    "dronevehicle with both boxes": {
        "labels/a.xml": format_voc(f"{BNDBOX}<polygon>{NUMBERED_CORNERS}</polygon>")
    },
    "rbox-ssdd": {
        "labels/a.xml": format_voc(f"<rotated_bndbox>{NUMBERED_CORNERS}</rotated_bndbox>")
    },
    "dior-r": {
        "labels/a.xml": format_voc(f"<robndbox>{NAMED_CORNERS}</robndbox><angle>37</angle>")
    },
    "rsdd-sar": {
        "labels/a.xml": format_voc(
            f"<robndbox>{format_tags('cx cy h w angle', (80, 40, 50, 10, RADIANS))}</robndbox>",
            head="<polarization>HH</polarization>",
        )
    },
    "fair1m": {
        "labelXml/a.xml": format_voc(
            f"<points>{format_tags('point ' * 5, POINTS + POINTS[:1])}</points>",
            name="<possibleresult><name>ship</name></possibleresult>",
        )
    },
    "cvat voc": {
        "Annotations/a.xml": format_voc(
            f"<bndbox>{format_tags('xmin ymin xmax ymax', (55, 35, 105, 45))}</bndbox><attributes>"
            f"<attribute>{format_tags('name value', ('rotation', DEGREES))}</attribute>"
            "</attributes>"
        ),
        "labelmap.txt": "ship:1,2,3::",
    },
    "cvat box": {"annotations.xml": format_cvat(CVAT_BOX + '<tag label="sunny"/>')},
    "cvat polygon": {"x.xml": format_cvat(f'<polygon label="ship" points="{";".join(POINTS)}"/>')},
    "cvat ellipse": {
        "x.xml": format_cvat(
            f'<ellipse label="ship" cx="80" cy="40" rx="25" ry="5" rotation="{DEGREES}"/>'
        )
    },
    "cvat coco": {
        "x.json": format_coco_json(
            dict(
                segmentation=[[55, 35, 105, 35, 105, 45, 55, 45]],
                bbox=[55, 35, 50, 10],
                attributes=dict(rotation=DEGREES),
            )
        )
    },
    "coco with both": {
        "x.json": format_coco_json(dict(segmentation=[FLAT_CORNERS], bbox=[57, 21, 46, 38]))
    },
    "x-anylabeling": {
        "images/a.json": format_labelme_json(
            dict(shape_type="rotation", points=CORNERS.tolist(), direction=1)
        )
    },
    "labelme oriented rectangle": {
        "images/a.json": format_labelme_json(
            dict(shape_type="oriented_rectangle", points=CORNERS.tolist())
        )
    },
    "label studio taxonomy": {
        "x.json": format_label_studio(STUDIO_BOX, dict(taxonomy=[["vessel"], ["vessel", "ship"]]))
    },
    "label studio choices": {"x.json": format_label_studio(STUDIO_BOX, dict(choices=["ship"]))},
    "labelme group": {
        "labels/renamed.json": format_labelme_json(
            dict(shape_type="rectangle", points=[[57, 21], [103, 59]], group_id=1),
            dict(shape_type="polygon", points=CORNERS.tolist(), group_id=1),
        )
    },
    "label studio": {"x.json": format_label_studio(STUDIO_BOX | dict(rectanglelabels=["ship"]))},
    "label studio in two results": {
        "x.json": format_label_studio(
            STUDIO_BOX, dict(labels=["ship"]), image="/data/local-files/?d=my%20set/a.png"
        )
    },
    "label studio polygon": {
        "x.json": format_label_studio(
            dict(points=(CORNERS / (2, 1)).tolist(), polygonlabels=["ship"]),
            image="s3://bucket/a.png?signature=1",
        )
    },
    "label studio json-min": {
        "x.json": [
            dict(
                image="/data/upload/a.png",
                annotator=1,
                label=[
                    STUDIO_BOX
                    | dict(rectanglelabels=["ship"], original_width=200, original_height=100)
                ],
            )
        ]
    },
    "pixel layer": {"labels/a.geojson": format_geojson(CORNERS, label=["ship"])},
    "pixel layer as qgis shows it": {
        "labels/a.geojson": format_geojson(CORNERS * (1, -1), label=["ship"])
    },
    "voc with an hbb copy": {
        "labels/hbb/a.xml": format_voc(BNDBOX),
        "labels/obb/a.xml": format_voc(ROBNDBOX),
    },
}

YOLO_BOX = "0 0.4 0.4 0.23 0.38"
AXIS_ALIGNED = {
    "yolo": {"labels/a.txt": YOLO_BOX, **NAMES},
    "yolo pose": {"labels/a.txt": f"{YOLO_BOX} 0.35 0.3 2 0 0 0", **NAMES},
    "yolo pose of nine columns": {"labels/a.txt": f"{YOLO_BOX} 0.35 0.3 0.45 0.5", **NAMES},
    "yolo pose by its settings": {
        "labels/a.txt": f"{YOLO_BOX} 0.9 0.9 0.1 0.1",
        "data.yaml": "names: [ship]\nkpt_shape: [2, 2]",
    },
    "coco": {"x.json": format_coco_json(dict(bbox=[57, 21, 46, 38], segmentation=[]))},
    "coco with its box as a polygon": {
        "x.json": format_coco_json(
            dict(bbox=[57, 21, 46, 38], segmentation=[BOUNDS.ravel().tolist()])
        )
    },
    "hit-uav": {
        "x.json": json.dumps(format_coco_json(dict(bbox=[57, 21, 46, 38])))
        .replace("annotations", "annotation")
        .replace("file_name", "filename")
    },
    "detectron2": {"x.json": format_coco_json(dict(bbox=[57, 21, 103, 59], bbox_mode=0))},
    "voc": {"labels/a.xml": format_voc(BNDBOX)},
    "cvat": {"x.xml": format_cvat('<box label="ship" xtl="57" ytl="21" xbr="103" ybr="59"/>')},
    "labelme": {
        "images/a.json": format_labelme_json(
            dict(shape_type="rectangle", points=[[103, 21], [57, 59]])
        )
    },
}


def has_warning(dataset, text):
    return any(text in line for line in dataset.report.format_summary())


XML = format_voc(ROBNDBOX)
BOX = dict(segmentation=[FLAT_CORNERS])


def repeat_text(pattern, names, text=None):
    """Map `pattern`, formatted with each of `names`, to `text`."""
    return {pattern.format(name): text for name in names}


def write_layout(files):
    """Write a dataset from file contents by path. A content of None writes an image."""
    images = [name for name, text in files.items() if text is None]
    return write_dataset_directory(
        {name: text for name, text in files.items() if text is not None}, images, SIZE
    )
