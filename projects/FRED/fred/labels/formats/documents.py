"""Detection of a label file's format from its content."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from fred.labels.report import Report
from fred.utils.errors import InputError

from . import coco, cvat, dota, label_studio, labelme, voc, yolo
from .labels import Labels
from .parsing import read_json, read_lines
from .xml_tree import read_xml

_SAMPLED_LINES, _LINES_PER_FILE = 200, 20

Reader = Callable[[Path, Any, Report], list[Labels]]


class UnknownFormat(InputError):
    """A valid JSON or XML file that does not hold labels of any known format."""


class IsVectorLayer(Exception):
    """A `.json` file that holds GeoJSON."""


def _has_key(document: Any, *keys: str) -> bool:
    return isinstance(document, dict) and any(key in document for key in keys)


def _select_reader(path: Path, document: Any, class_field: str | None) -> Reader:
    if isinstance(document, Element):
        if document.tag in ("annotation", "HRSC_Image"):
            return functools.partial(voc.read_voc, class_field=class_field)
        if document.tag == "annotations":
            return cvat.read_cvat
        raise UnknownFormat(f"{path}: <{document.tag}> is not VOC's, HRSC2016's or CVAT's XML")
    if _has_key(document, "features"):
        raise IsVectorLayer
    if _has_key(document, "shapes"):
        return labelme.read_labelme
    if _has_key(document, "annotations", "categories"):
        return coco.read_coco
    if isinstance(document, list) and any(_has_key(task, "data", "annotator") for task in document):
        return label_studio.read_label_studio
    raise UnknownFormat(f"{path}: is not a COCO, labelme, Label Studio or GeoJSON file")


def read_document(path: Path, class_field: str | None, report: Report) -> list[Labels]:
    """Read the labels of each image in a JSON or XML file."""
    document = read_xml(path) if path.suffix.lower() == ".xml" else read_json(path)
    read = _select_reader(path, document, class_field)
    with report.collect(path):
        return read(path, document, report)
    return []


def read_first_lines(files: Sequence[Path]) -> list[list[str]]:
    """Return the fields of the first object lines of the first non-empty text files."""
    lines: list[list[str]] = []
    for path in files:
        try:
            texts = (line for _, line in read_lines(path) if not dota.HEADER.match(line))
            lines += (line.split() for line in islice(texts, _LINES_PER_FILE))
        except InputError:
            continue  # The format's reader reports the error.
        if len(lines) >= _SAMPLED_LINES:
            break
    return lines


def _infer_line_format(fields: list[str], has_class_ids: bool) -> str | None:
    """Infer the format of one line. Return None if it is ambiguous."""
    try:
        numbers = sorted(abs(float(field)) for field in fields[1:])
    except ValueError:
        return "DOTA" if len(fields) > 8 else None
    if len(numbers) < 4:
        return None
    if len(numbers) < 7 or numbers[len(numbers) // 2] < yolo.MAX_NORMALIZED_COORDINATE:
        return "YOLO"
    if len(fields) == dota.UCAS_COLUMNS:
        return "UCAS-AOD"
    return "YOLO" if has_class_ids else "DOTA"  # The line is in pixels, and its class is a number.


def infer_text_format(lines: Sequence[list[str]], has_class_ids: bool) -> str:
    """Infer the format by majority vote. `has_class_ids`: a `data.yaml` numbers the classes."""
    votes = Counter(filter(None, (_infer_line_format(fields, has_class_ids) for fields in lines)))
    return max(votes, key=votes.__getitem__, default="YOLO" if has_class_ids else "DOTA")
