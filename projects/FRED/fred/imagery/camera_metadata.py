"""Reading of a drone camera's position, attitude and focal length from EXIF and XMP."""

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image

_Tag, _GpsTag = ExifTags.Base, ExifTags.GPS
# A numeric property in any namespace, written as an attribute or as an element.
_XMP_NUMBER = re.compile(
    rb""":(\w+)(?:\s*=\s*["']|>)\s*([+-]?\d+(?:\.\d*)?(?:[eE][+-]?\d+)?)(?:/([1-9]\d*))?\s*["'<]"""
)
_XMP_CROP = re.compile(rb"""crs:HasCrop(?:\s*=\s*["']|>)True""")
_FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # mm; 35 mm equivalents refer to the diagonal
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
_ASPECT_TOLERANCE = 0.01
_MAX_SENSOR_ASPECT = 1.55  # A wider photo, such as 16:9, is cropped from a 4:3 sensor.


class UnusableCameraError(Exception):
    """The photo has drone metadata that does not determine its geometry. The message says why."""


@dataclass(frozen=True)
class Camera:
    """A pinhole camera above flat ground. Angles are in degrees, and are applied in this order."""

    size: tuple[int, int]  # of the stored image, before its EXIF orientation
    orientation: int  # the EXIF orientation
    focal_length: float  # pixels
    altitude: float  # meters above the takeoff point
    position: tuple[float, float] | None  # WGS 84 longitude and latitude
    yaw: float | None  # clockwise from north
    pitch: float  # 0 is horizontal, and -90 is straight down
    roll: float


def _parse_xmp_numbers(packet: bytes) -> dict[str, float]:
    """Return the finite numeric properties of an XMP packet, by name without the namespace."""
    matches = _XMP_NUMBER.findall(packet)
    numbers = {
        name.decode(): float(value) / float(divisor or 1) for name, value, divisor in matches
    }
    return {name: value for name, value in numbers.items() if math.isfinite(value)}


def _get_first(xmp: dict[str, float], *names: str) -> float | None:
    return next((xmp[name] for name in names if name in xmp), None)


def _get_positive(tags: dict[Any, Any], key: Any) -> float | None:
    """Return a tag's value if it is a positive number. Cameras write 0 or 0/0 for unknown."""
    try:
        value = float(tags[key])
    except (KeyError, TypeError, ValueError):
        return None
    return value if 0 < value < math.inf else None


def _read_position(gps: dict[int, Any], xmp: dict[str, float]) -> tuple[float, float] | None:
    def read_degrees(tag: int, reference_tag: int, negative: str) -> float | None:
        try:
            degrees, minutes, seconds = map(float, gps[tag])
            sign = -1 if gps[reference_tag].upper().startswith(negative) else 1
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        return sign * (degrees + minutes / 60 + seconds / 3600)

    # XMP has more digits than EXIF. Some DJI firmware misspells the longitude.
    from_xmp = _get_first(xmp, "GpsLongitude", "GpsLongtitude"), xmp.get("GpsLatitude")
    from_exif = (
        read_degrees(_GpsTag.GPSLongitude, _GpsTag.GPSLongitudeRef, "W"),
        read_degrees(_GpsTag.GPSLatitude, _GpsTag.GPSLatitudeRef, "S"),
    )
    for longitude, latitude in (from_xmp, from_exif):
        if longitude is None or latitude is None or longitude == latitude == 0:  # 0, 0 is no fix.
            continue
        if abs(longitude) <= 180 and abs(latitude) < 90:
            return longitude, latitude
    return None


def _compute_focal_length(
    size: tuple[int, int], tags: dict[int, Any], xmp: dict[str, float]
) -> float:
    """Return the focal length without digital zoom, in the pixels of a possibly resized image."""
    width, height = size
    original_width = _get_positive(tags, _Tag.ExifImageWidth) or width
    if calibrated := _get_positive(xmp, "CalibratedFocalLength"):
        # Editors update the EXIF size when they resize a photo, but not the optical center.
        center_x = _get_positive(xmp, "CalibratedOpticalCenterX")
        return calibrated * width / (2 * center_x if center_x else original_width)
    if equivalent := _get_positive(tags, _Tag.FocalLengthIn35mmFilm):
        sensor_height = height if width / height < _MAX_SENSOR_ASPECT else width * 3 / 4
        return equivalent * math.hypot(width, sensor_height) / _FULL_FRAME_DIAGONAL
    millimeters = _get_positive(tags, _Tag.FocalLength)
    resolution = _get_positive(tags, _Tag.FocalPlaneXResolution)
    unit = _MM_PER_RESOLUTION_UNIT.get(tags.get(_Tag.FocalPlaneResolutionUnit, 2))
    if millimeters and resolution and unit:
        return millimeters * resolution / unit * width / original_width
    raise UnusableCameraError("it has no 35 mm equivalent focal length, and no sensor size")


def _check_framing(size: tuple[int, int], tags: dict[int, Any], packet: bytes) -> None:
    """Raise `UnusableCameraError` if the pixels no longer have the camera's field of view."""
    width, height = (_get_positive(tags, t) for t in (_Tag.ExifImageWidth, _Tag.ExifImageHeight))
    aspect_error = abs(size[0] / size[1] * height / width - 1) if width and height else 0
    if aspect_error > _ASPECT_TOLERANCE or _XMP_CROP.search(packet):
        raise UnusableCameraError("it was cropped or rotated after it was taken")
    if size[1] > size[0]:
        raise UnusableCameraError("it is stored in portrait format, so its rotation is unknown")


def _read_attitude(xmp: dict[str, float], nadir_gsd: float) -> tuple[float | None, float, float]:
    """Return the camera's yaw, pitch and roll."""
    yaw, pitch, roll = (
        _get_first(xmp, f"Gimbal{axis}Degree", f"Camera{axis}Degree")
        for axis in ("Yaw", "Pitch", "Roll")
    )
    if pitch is None or not (yaw or pitch or roll):  # DJI's Mini series writes three zeros.
        raise UnusableCameraError(
            "its gimbal angles are missing or all 0 (if the camera pointed straight down, "
            f"--gsd {nadir_gsd:.3g} gives lengths in meters)"
        )
    if not yaw and not roll:  # The gimbal recorded only its pitch, and follows the aircraft.
        yaw = xmp.get("FlightYawDegree", yaw)
    return yaw, pitch, roll or 0.0


def read_camera(image: Image.Image) -> Camera | None:
    """Return the camera of a drone photo, or None if `image` has no drone metadata.

    Raises:
        UnusableCameraError: if the metadata is incomplete, or does not match the pixels.
    """
    packet = image.info.get("xmp") or b""
    packet = packet.encode() if isinstance(packet, str) else packet
    xmp = _parse_xmp_numbers(packet)
    altitude = _get_first(xmp, "RelativeAltitude", "AboveGroundAltitude")
    if altitude is None and _get_first(xmp, "GimbalPitchDegree", "CameraPitchDegree") is None:
        return None
    if altitude is None or altitude < 1:
        value = "missing" if altitude is None else f"{altitude:g} m"
        raise UnusableCameraError(f"its altitude above the takeoff point is {value}")
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of malformed EXIF data.
        exif = image.getexif()
        tags, gps = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}, exif.get_ifd(ExifTags.IFD.GPSInfo)
    _check_framing(image.size, tags, packet)
    zoom = max(_get_positive(tags, _Tag.DigitalZoomRatio) or 1, 1)
    if zoom > 1 and b"drone-dji" not in packet:
        raise UnusableCameraError(f"its focal length may or may not include a {zoom:g}x zoom")
    focal_length = zoom * _compute_focal_length(image.size, tags, xmp)
    orientation, position = tags.get(_Tag.Orientation, 1), _read_position(gps, xmp)
    attitude = _read_attitude(xmp, altitude / focal_length)
    return Camera(image.size, orientation, focal_length, altitude, position, *attitude)
