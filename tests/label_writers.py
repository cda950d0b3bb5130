"""Dataset writers that follow the formats' specifications, independently of FRED's writers."""

import json
import math

import numpy as np
import shapely
from helpers import write_raster
from pyogrio import raw
from rasterio.transform import from_origin
from rasterio.warp import transform

from fred.geometry import fit_rectangles


def link_images(dataset, directory):
    directory.mkdir(parents=True)
    for sample in dataset.samples:
        (directory / sample.image.name).symlink_to(sample.image.resolve())


def iterate_rotated_boxes(sample):
    """Yield each object's center, side lengths, and angle in radians clockwise on screen."""
    for a, b, c, _ in fit_rectangles(sample.corners):
        yield *((a + c) / 2).tolist(), math.dist(a, b), math.dist(b, c), math.atan2(*(b - a)[::-1])


def write_yolo(dataset, root):
    link_images(dataset, root / "images" / "train")
    (root / "labels" / "train").mkdir(parents=True)
    (root / "data.yaml").write_text(f"train: images/train\nnames: {dataset.class_names}\n")
    for sample in dataset.samples:
        ids = [dataset.class_names.index(name) for name in sample.classes]
        table = np.column_stack([ids, (sample.corners / sample.size).reshape(-1, 8)])
        np.savetxt(root / "labels" / "train" / f"{sample.name}.txt", table, "%.6g")


def make_coco_writer(use_polygons):
    def write(dataset, root):
        link_images(dataset, root / "train2017")
        images, annotations = [], []
        for number, sample in enumerate(dataset.samples):
            images.append(dict(id=number, file_name=sample.image.name))
            for corners, name, (*box, angle) in zip(
                sample.corners, sample.classes, iterate_rotated_boxes(sample), strict=True
            ):
                shape = (
                    dict(segmentation=[corners.ravel().tolist()])
                    if use_polygons
                    else dict(bbox=[*box, -math.degrees(angle)])
                )
                annotations.append(
                    dict(image_id=number, category_id=dataset.class_names.index(name) + 3, **shape)
                )
        categories = [dict(id=n, name=name) for n, name in enumerate(dataset.class_names, 3)]
        (root / "annotations").mkdir()
        document = dict(images=images, annotations=annotations, categories=categories)
        (root / "annotations" / "instances_train2017.json").write_text(
            json.dumps(document, indent=1)
        )

    return write


def make_xml_writer(images, document, entry):
    def write(dataset, root):
        link_images(dataset, root / images)
        (root / "Annotations").mkdir()
        for sample in dataset.samples:
            objects = "\n".join(
                entry.format(name, *box)
                for name, box in zip(sample.classes, iterate_rotated_boxes(sample), strict=True)
            )
            (root / "Annotations" / f"{sample.name}.xml").write_text(document.format(objects))

    return write


def make_gis_writer(suffix, crs):
    def write(dataset, root):
        root.mkdir()
        shapes, classes = [], []
        for number, sample in enumerate(dataset.samples):
            affine = from_origin(4e5 + 500 * number, 5e6, 0.5, 0.5)
            blank = np.zeros(sample.size[::-1], np.uint8)
            write_raster(
                root / f"{sample.name}.tif",
                blank,
                crs="EPSG:32633",
                transform=affine,
                compress="deflate",
            )
            x, y = transform("EPSG:32633", crs, *(affine * sample.corners.reshape(-1, 2).T))
            shapes += list(shapely.polygons(np.stack([x, y], 1).reshape(-1, 4, 2)))
            classes += list(sample.classes)
        path = str(root / f"labels{suffix}")
        raw.write(
            path,
            shapely.to_wkb(shapes),
            [np.array(classes, object)],
            ["Class"],
            crs=crs,
            geometry_type="Polygon",
        )

    return write


ROLABELIMG = (
    "<object><type>robndbox</type><name>{}</name><difficult>0</difficult><robndbox><cx>{}</cx>"
    "<cy>{}</cy><w>{}</w><h>{}</h><angle>{}</angle></robndbox></object>"
)
HRSC = (
    "<HRSC_Object><Class_ID>100000001</Class_ID><mbox_cx>{1}</mbox_cx><mbox_cy>{2}</mbox_cy>"
    "<mbox_w>{3}</mbox_w><mbox_h>{4}</mbox_h><mbox_ang>{5}</mbox_ang></HRSC_Object>"
)

# Each format's writer, and whether it keeps the corners.
WRITERS = {
    "yolo": (write_yolo, True),
    "coco polygons": (make_coco_writer(True), True),
    "coco boxes": (make_coco_writer(False), False),
    "rolabelimg": (make_xml_writer("images", "<annotation>\n{}\n</annotation>", ROLABELIMG), False),
    "hrsc": (
        make_xml_writer(
            "AllImages", "<HRSC_Image><HRSC_Objects>{}</HRSC_Objects></HRSC_Image>", HRSC
        ),
        False,
    ),
    "geojson": (make_gis_writer(".geojson", "EPSG:4326"), True),
    "geopackage": (make_gis_writer(".gpkg", "EPSG:3857"), True),
    "shapefile": (make_gis_writer(".shp", "EPSG:32632"), True),
}
