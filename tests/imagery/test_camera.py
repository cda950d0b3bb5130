"""The georeference of drone photos, against OpenCV's projection and pyproj's geodesics."""

import io
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from output_helpers import read_csv, write_zones
from PIL import ExifTags, Image
from pyproj import Geod
from scene_helpers import BlobBackend
from scipy.spatial.transform import Rotation
from traffic_helpers import draw_blobs, run_with_backend

from fred.imagery.images import open_scene, open_scene_with_camera
from fred.inference.detector import Detector

Tag, GEOD = ExifTags.Base, Geod(ellps="WGS84")
SIZE, POSITION, ALTITUDE = (320, 240), (-70.5, -33.25), 40.0
FOCAL_LENGTH = 24 * 400 / np.hypot(36, 24)  # pixels


def save_photo(name="photo.jpg", size=SIZE, exif=None, orientation=1, has_gps=True, **xmp):
    """Write a JPEG with DJI's tags, and one 40 x 16 px car at (200, 80) that faces right."""
    pixels = draw_blobs(np.full((*SIZE[::-1], 3), 60, np.uint8), [(200, 80, 40, 16, 0)])
    pixels[74:86, 210:218, 1] = 255
    defaults = dict(
        GimbalYawDegree=30, GimbalPitchDegree=-90, GimbalRollDegree=0, FlightYawDegree=75
    )
    values = defaults | dict(RelativeAltitude=ALTITUDE) | xmp
    attributes = " ".join(f'drone-dji:{k}="{v:+.2f}"' for k, v in values.items() if v is not None)
    tags = Image.Exif()
    tags[Tag.Orientation] = orientation
    defaults = {Tag.FocalLengthIn35mmFilm: 24, Tag.ExifImageWidth: 320, Tag.ExifImageHeight: 240}
    tags[ExifTags.IFD.Exif] = defaults | (exif or {})
    if has_gps:
        tags[ExifTags.IFD.GPSInfo] = {1: "S", 2: (33.0, 15.0, 0.0), 3: "W", 4: (70.0, 30.0, 0.0)}
    packet = f"<x:xmpmeta><rdf:Description {attributes}/></x:xmpmeta>".encode()
    Image.fromarray(pixels).resize(size).save(name, exif=tags, xmp=packet, quality=95)
    return name


def locate_points(source, pixels):
    with open_scene_with_camera(source) as scene:
        return scene.georeference.to_degrees(np.array(pixels, float))


@pytest.mark.parametrize("angles", [(0.1, -90, 0), (30, -90, 0), (-155, -90, 180), (110, -75, 3)])
def test_ground_points_project_to_their_pixels(angles):
    names = "GimbalYawDegree", "GimbalPitchDegree", "GimbalRollDegree"
    path = save_photo(**dict(zip(names, angles, strict=True)))
    azimuths, distances = np.array([0, 80, 200, 300.0]), np.array([5, 20, 12, 18.0])
    expected = np.column_stack(GEOD.fwd(*np.tile(POSITION, (4, 1)).T, azimuths, distances)[:2])
    north, east = distances * np.cos(np.radians(azimuths)), distances * np.sin(np.radians(azimuths))
    rays = (
        Rotation.from_euler("ZYX", angles, degrees=True)
        .inv()
        .apply(np.column_stack([north, east, [ALTITUDE] * 4]))
    )
    intrinsics = np.array([[FOCAL_LENGTH, 0, 160], [0, FOCAL_LENGTH, 120], [0, 0, 1]])
    pixels = cv2.projectPoints(
        rays[:, [1, 2, 0]].copy(), np.zeros(3), np.zeros(3), intrinsics, None
    )[0][:, 0]
    assert locate_points(path, pixels) == pytest.approx(expected, abs=1e-8)
    with open_scene_with_camera(path) as scene:
        assert scene.georeference.to_pixels(expected, "EPSG:4326") == pytest.approx(
            pixels, abs=0.01
        )


def test_detect_writes_meters_and_headings_from_north():
    log = run_with_backend(save_photo(), backend=BlobBackend(gsd=(0.1, 0.5)))
    assert "from the camera's metadata" in log
    (feature,) = json.loads(Path("out/photo.geojson").read_text())["features"]
    gsd, properties = ALTITUDE / FOCAL_LENGTH, feature["properties"]
    assert properties["length_m"] == pytest.approx(40 * gsd, rel=0.04)
    assert properties["heading"] == pytest.approx(120, abs=1)
    center = shapely.geometry.shape(feature["geometry"]).centroid
    azimuth, _, distance = GEOD.inv(*POSITION, center.x, center.y)
    assert (azimuth, distance) == pytest.approx((75, np.hypot(40, 40) * gsd), rel=0.02)
    assert Path("out/photo.png").exists() and "longitude" in read_csv("out/photo.csv")[0]


@pytest.mark.parametrize(
    ("options", "focal_length"),
    [
        (dict(size=(160, 120)), FOCAL_LENGTH / 2),
        (dict(size=(320, 180), exif={Tag.ExifImageHeight: 180}), FOCAL_LENGTH),
        (dict(exif={Tag.DigitalZoomRatio: 2.0}), 2 * FOCAL_LENGTH),
        (dict(exif={Tag.DigitalZoomRatio: 0.0}), FOCAL_LENGTH),
        (dict(CalibratedFocalLength=2500, CalibratedOpticalCenterX=1600), 250),
        (
            dict(
                exif={
                    Tag.FocalLengthIn35mmFilm: 0,
                    Tag.FocalLength: 8.0,
                    Tag.FocalPlaneXResolution: 300.0,
                    Tag.FocalPlaneResolutionUnit: 3,
                }
            ),
            240,
        ),
    ],
    ids=["resized", "16:9", "zoom", "no zoom", "calibrated", "focal plane"],
)
def test_resolution_follows_the_focal_length(options, focal_length):
    with open_scene_with_camera(save_photo(**options)) as scene:
        assert scene.gsd == pytest.approx(ALTITUDE / focal_length)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_does_not_move_objects(orientation):
    detector = Detector(BlobBackend())
    paths = save_photo("a.jpg"), save_photo("b.jpg", orientation=orientation)
    first, second = (detector(path).__geo_interface__["features"][0] for path in paths)
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in (first, second)]
    assert shapely.hausdorff_distance(*shapes) < 1e-7
    assert first["properties"]["heading"] == pytest.approx(second["properties"]["heading"], abs=0.1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(GimbalPitchDegree=-45), "oblique: the camera is 45.0 degrees"),
        (dict(GimbalPitchDegree=0), "oblique: the camera is 90.0 degrees"),
        (
            dict(GimbalPitchDegree=0, GimbalYawDegree=0),
            "all 0 (if the camera pointed straight down, --gsd 0.18 ",
        ),
        (dict(GimbalPitchDegree=None), "missing or all 0"),
        (dict(RelativeAltitude=-3), "takeoff point is -3 m"),
        (dict(RelativeAltitude=None), "takeoff point is missing"),
        (dict(size=(320, 200)), "cropped or rotated"),
        (dict(exif={Tag.FocalLengthIn35mmFilm: 0}), "no 35 mm equivalent"),
        (dict(exif={Tag.FocalLengthIn35mmFilm: 4}), "too wide"),
    ],
)
def test_unusable_metadata_gives_pixels_and_the_reason(options, reason):
    assert reason in run_with_backend(save_photo(**options), "--format", "csv")
    assert "length_px" in read_csv("out/photo.csv")[0]


def test_photo_without_gps_has_lengths_in_meters():
    assert "no GPS position" in run_with_backend(save_photo(has_gps=False))
    row = read_csv("out/photo.csv")[0]
    assert "length_m" in row and "longitude" not in row


def test_unrecorded_gimbal_yaw_is_the_yaw_of_the_aircraft():
    expected = locate_points(save_photo("a.jpg", GimbalYawDegree=75), [(0, 0)])
    assert locate_points(save_photo(GimbalYawDegree=0), [(0, 0)]) == pytest.approx(
        expected, abs=1e-9
    )


def test_bytes_pillow_images_and_xmp_elements_have_the_same_georeference():
    data = Path(save_photo()).read_bytes()
    expected, image = locate_points("photo.jpg", [(0, 0)]), Image.open(io.BytesIO(data))
    values = dict(RelativeAltitude="400/10", GimbalPitchDegree=-90, GimbalYawDegree=30)
    elements = "".join(f"<a:{key}>{value}</a:{key}>" for key, value in values.items())
    image.save("edited.jpg", exif=image.getexif(), xmp=elements.encode())
    for source in (data, image, "edited.jpg"):
        assert locate_points(source, [(0, 0)]) == pytest.approx(expected, abs=1e-9)
    with open_scene("photo.jpg") as scene:  # Training reads labels in pixels.
        assert scene.georeference is None


def test_gsd_option_corrects_the_altitude():
    features = Detector(BlobBackend())(save_photo(), gsd=0.1).__geo_interface__["features"]
    assert features[0]["properties"]["length_m"] == pytest.approx(4, rel=0.04)


def test_zones_in_degrees_count_overlapping_photos_once_and_zones_in_pixels_twice():
    paths = save_photo("a.jpg"), save_photo("b.jpg", GimbalYawDegree=32)
    zones = {"1": shapely.Point(POSITION).buffer(0.0002), "2": shapely.box(150, 50, 250, 110)}
    for expected, zone in zones.items():
        run_with_backend(
            *paths, "--zones", write_zones("z.geojson", [zone], [{}]), "--format", "csv"
        )
        assert read_csv("out/zones.csv")[0]["blob"] == expected
