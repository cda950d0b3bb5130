"""Pascal VOC's XML, with one file per image, and its extensions by datasets and tools."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from fred.labels.report import Report
from fred.structures.sample import LabelType
from fred.utils.errors import InputError

from .labels import NO_POLYGON, Labels
from .parsing import check_count, parse_number, parse_points, parse_size
from .shapes import Shape, make_hbb, make_rotated_box, rotate_bounds, select_exact_shape
from .xml_tree import LINE_ATTRIBUTE

# The tags of each shape's numbers. They are in the object element, or in one of its children.
_CORNER_TAGS = [
    "x0 y0 x1 y1 x2 y2 x3 y3",
    "x1 y1 x2 y2 x3 y3 x4 y4",  # RBox-SSDD, DroneVehicle
    "x_left_top y_left_top x_right_top y_right_top "  # DIOR-R, MAR20
    "x_right_bottom y_right_bottom x_left_bottom y_left_bottom",
]
_OBB_TAGS = [  # a center, two sides, and radians clockwise
    "cx cy w h angle",  # roLabelImg, RSDD-SAR, HIT-UAV
    "mbox_cx mbox_cy mbox_w mbox_h mbox_ang",  # HRSC2016
]
_HBB_TAGS = "xmin ymin xmax ymax"
_POINT_PATHS = ["points/point", "polygon/pt/*"]  # FAIR1M's "x,y", and LabelMe's <x> and <y>
_NAME_PATHS = ["name", "possibleresult/name"]
_SIZE_PATHS = [("size/width", "size/height"), ("Img_SizeWidth", "Img_SizeHeight")]
_RESERVED_TAGS = {"name", "difficult", "type", "angle", "rotation", *" ".join(_OBB_TAGS).split()}


def _parse_numbers(element: Element, names: str) -> list[float] | None:
    """Parse the numbers in the tags `names`. Return None if the object has no such shape."""
    tags = names.split()
    for parent in (element, *element):
        texts = [parent.findtext(tag) for tag in tags]
        if texts[0] is not None and (texts[-1] is not None or texts[-2] is not None):
            if None in texts:
                raise InputError(f"<{parent.tag}> has no <{tags[texts.index(None)]}>")
            return [parse_number(text) for text in texts]
    return None


def _iterate_shapes(element: Element, rotation: str | None, along_height: bool) -> Iterator[Shape]:
    """Yield all of an object's shapes, the most exact first."""
    for tags in _CORNER_TAGS:
        if numbers := _parse_numbers(element, tags):
            yield Shape(parse_points(numbers))
    for tags in _POINT_PATHS:
        if parts := element.findall(tags):
            yield Shape(parse_points([v for part in parts for v in (part.text or "").split(",")]))
    for tags in _OBB_TAGS:
        if numbers := _parse_numbers(element, tags):
            x, y, width, height, angle = numbers
            if abs(angle) > math.tau + 0.01:
                raise InputError(f"the angle is {angle:g}, expected radians within [-2 pi, 2 pi]")
            width, height = (height, width) if along_height else (width, height)
            yield make_rotated_box(x, y, width, height, math.degrees(angle))
    if numbers := _parse_numbers(element, _HBB_TAGS):
        left, top, right, bottom = numbers
        if rotation is None:
            yield make_hbb(left, top, right, bottom)
        else:  # CVAT
            yield rotate_bounds(left, top, right, bottom, parse_number(rotation))


def _reject_unknown_angles(element: Element) -> None:
    """Reject an object with an angle in an unknown format, which would be read as an HBB."""
    for child in element.iter():
        is_angle_tag = re.search("robndbox|rotat|angle|theta", child.tag, re.IGNORECASE)
        if is_angle_tag and (len(child) or (child.text or "").strip("0. \n\t")):
            raise InputError(f"<{child.tag}> describes a rotated box in an unsupported format")


def read_voc(path: Path, root: Element, report: Report, class_field: str | None) -> list[Labels]:
    """Read one file. As in HRSC2016's benchmark, its objects are all "ship" by default."""
    sizes = (parse_size(*map(root.findtext, tags)) for tags in _SIZE_PATHS)
    labels = Labels(path, "XML", size=next(filter(None, sizes), None))
    # RSDD-SAR has roLabelImg's tags, but its angle is the direction of <h>.
    along_height = root.find("polarization") is not None or "RSDD" in root.findtext("folder", "")
    objects = [*root.iter("object"), *root.iter("HRSC_Object")]
    check_count(len(objects))
    for element in objects:
        location = f"{path}:{element.get(LINE_ATTRIBUTE)}"
        with report.collect(location):
            keys = {child.tag: (child.text or "").strip() for child in element if not len(child)}
            for attribute in element.findall("attributes/attribute"):
                keys[attribute.findtext("name", "")] = attribute.findtext("value", "")
            rotation = keys.get("rotation") if element.find("rotation") is None else None
            shapes = list(_iterate_shapes(element, rotation, along_height))
            if not shapes and element.find("point") is not None:  # DroneVehicle has some.
                report.warn(NO_POLYGON, location)
                continue
            if all(shape.label_type == LabelType.HBB for shape in shapes):
                _reject_unknown_angles(element)
            if not shapes:
                raise InputError("<object> has neither corners, <robndbox> nor <bndbox>")
            if class_field:
                name = keys.get(class_field, "")
            else:
                default = "ship" if element.tag == "HRSC_Object" else ""
                name = next(filter(None, map(element.findtext, _NAME_PATHS)), default)
            extras = {key: text or None for key, text in keys.items() if key not in _RESERVED_TAGS}
            labels.add(location, select_exact_shape(shapes), name, keys.get("difficult"), extras)
    return [labels]
