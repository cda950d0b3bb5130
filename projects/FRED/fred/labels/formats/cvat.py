"""The XML that CVAT exports as "CVAT for images": all images and their shapes in one file."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from fred.labels.report import Report
from fred.utils.errors import InputError

from .labels import BENT_LINE, NO_POLYGON, Labels
from .parsing import check_count, expect_structure, parse_number, parse_points, parse_size
from .rle import compute_rle_hull
from .shapes import Shape, make_open_shapes, make_rotated_box, rotate_bounds
from .xml_tree import LINE_ATTRIBUTE


def _parse_vertices(element: Element) -> np.ndarray:
    return parse_points(element.attrib["points"].replace(";", ",").split(","))


def _parse_shapes(element: Element) -> list[Shape]:
    if element.tag in ("points", "polyline"):
        return make_open_shapes(_parse_vertices(element), is_line=element.tag == "polyline")
    return [_parse_closed_shape(element)]


def _parse_closed_shape(element: Element) -> Shape:
    def parse_attributes(*keys: str) -> list[float]:
        return [parse_number(element.attrib[key]) for key in keys]

    degrees = parse_number(element.get("rotation", 0))
    if element.tag == "box":
        left, top, right, bottom = parse_attributes("xtl", "ytl", "xbr", "ybr")
        return rotate_bounds(left, top, right, bottom, degrees)
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        return make_rotated_box(x, y, 2 * radius_x, 2 * radius_y, degrees)
    if element.tag == "polygon":
        return Shape(_parse_vertices(element))
    if element.tag == "mask":  # Runs of background and object alternate, row by row.
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        runs = [int(parse_number(run)) for run in element.attrib["rle"].split(",")]
        hull = compute_rle_hull(runs, round(width), round(height), column_major=False)
        return Shape(hull.polygon + (left, top))
    raise InputError(f"<{element.tag}> is not a box, ellipse, polygon, mask, point or line")


def read_cvat(path: Path, root: Element, report: Report) -> list[Labels]:
    if root.find("track") is not None:
        raise InputError('holds tracks of a video; export the task as "CVAT for images"')
    check_count(sum(map(len, root.findall("image"))))
    images = []
    for image in root.findall("image"):
        size = parse_size(image.get("width"), image.get("height"))
        name = "/".join(filter(None, (image.get("subset"), image.get("name"))))
        labels = Labels(path, "CVAT", name, size)
        for element in image:
            location = f"{path}:{element.get(LINE_ATTRIBUTE)}"
            if element.tag == "skeleton":
                report.warn(NO_POLYGON, location)
            elif element.tag != "tag":  # A tag is an image-level label.
                with report.collect(location), expect_structure(f"a CVAT <{element.tag}>"):
                    attributes = element.findall("attribute")
                    extras: dict[str, object] = {e.attrib["name"]: e.text for e in attributes}
                    difficult = extras.pop("difficult", None)
                    if element.get("occluded") == "1":
                        extras["occluded"] = True
                    label, group = element.get("label", ""), element.get("group_id")
                    if not (shapes := _parse_shapes(element)):
                        report.warn(BENT_LINE, location)
                    for shape in shapes:
                        labels.add(location, shape, label, difficult, extras, group)
        images.append(labels)
    return images
