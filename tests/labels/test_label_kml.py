"""Zones in KML from Google Earth: in Folder elements, and mixed with points and lines."""

import zipfile
from pathlib import Path

import pytest
import shapely

from fred.imagery.vector_layers import PolygonLayer
from fred.utils.errors import InputError

PIN = "<Point><coordinates>15.1,36.1,0</coordinates></Point>"
PATH = "<LineString><coordinates>15,36,0 16,37,0</coordinates></LineString>"
WEST, EAST = shapely.box(15, 36, 15.5, 37), shapely.box(15.5, 36, 16, 37)


def format_polygon(polygon):
    coordinates = " ".join(f"{x},{y},0" for x, y in polygon.exterior.coords)
    ring = f"<LinearRing><coordinates>{coordinates}</coordinates></LinearRing>"
    return f"<Polygon><outerBoundaryIs>{ring}</outerBoundaryIs></Polygon>"


def format_element(tag, name, content):
    return f"<{tag}><name>{name}</name>{content}</{tag}>"


def write_kml(suffix, content):
    document = format_element("Document", "site", content)
    text = f'<kml xmlns="http://www.opengis.net/kml/2.2">{document}</kml>'
    path = Path(f"zones{suffix}")
    if suffix == ".kmz":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("doc.kml", text)
    else:
        path.write_text(text)
    return path


WEST_ZONE = format_element("Placemark", "West", format_polygon(WEST))
EAST_ZONE = format_element("Placemark", "East", format_polygon(EAST))
MARKERS = format_element("Placemark", "Takeoff", PIN) + format_element("Placemark", "Route", PATH)
DOCUMENTS = {
    "sibling elements": format_element("Folder", "A", WEST_ZONE)
    + format_element("Folder", "B", EAST_ZONE),
    "elements with equal names": "".join(
        format_element("Folder", "A", zone) for zone in (WEST_ZONE, MARKERS, EAST_ZONE)
    ),
    "nested elements": format_element(
        "Folder", "A", WEST_ZONE + format_element("Folder", "B", EAST_ZONE)
    ),
    "pins and paths": WEST_ZONE + MARKERS + EAST_ZONE,
    "polygon with a pin": WEST_ZONE
    + format_element(
        "Placemark", "East", f"<MultiGeometry>{PIN}{format_polygon(EAST)}</MultiGeometry>"
    ),
}


@pytest.mark.parametrize("suffix", [".kml", ".kmz"])
@pytest.mark.parametrize("document", DOCUMENTS)
def test_kml_yields_each_polygon_once(document, suffix):
    layer = PolygonLayer.read(write_kml(suffix, DOCUMENTS[document]))
    zones = dict(zip(layer.fields["Name"].tolist(), layer.shapes, strict=True))
    assert len(layer.shapes) == 2 and zones["West"].equals(WEST) and zones["East"].equals(EAST)


def test_kml_without_polygons_is_rejected():
    with pytest.raises(InputError, match="no polygons"):
        PolygonLayer.read(write_kml(".kml", MARKERS))
