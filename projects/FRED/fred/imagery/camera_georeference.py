"""The georeference of a near-nadir drone photo, from a pinhole camera above flat ground."""

import math

import numpy as np
from PIL import Image

from fred.structures.georeference import WGS84, CameraGeoreference
from fred.structures.homography import compute_local_scales

from .camera_metadata import Camera, UnusableCameraError, read_camera
from .scene import CAMERA_METADATA, Scene

MAX_TILT = 20.0  # degrees from nadir; errors in pitch and terrain height grow with the tilt
_MAX_RAY_ANGLE = 75.0  # degrees from nadir, for the image's corners
# The linear map from displayed to stored offsets from the image center, by EXIF orientation.
_STORED_AXES = {
    2: [[-1, 0], [0, 1]],
    3: [[-1, 0], [0, -1]],
    4: [[1, 0], [0, -1]],
    5: [[0, 1], [1, 0]],
    6: [[0, 1], [-1, 0]],
    7: [[0, -1], [-1, 0]],
    8: [[0, -1], [1, 0]],
}


def _build_rotation(degrees: float, first_axis: int, second_axis: int) -> np.ndarray:
    """Return the (3, 3) rotation from `first_axis` toward `second_axis`."""
    matrix, axes = np.eye(3), [first_axis, second_axis]
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix[np.ix_(axes, axes)] = [[cos, -sin], [sin, cos]]
    return matrix


def compute_ground_homography(camera: Camera, size: tuple[int, int]) -> np.ndarray:
    """Return the (3, 3) map from pixels to meters east and north of the point below `camera`.

    Args:
        size: the width and height of the displayed image.
    """
    axes = np.array(_STORED_AXES.get(camera.orientation, np.eye(2)))
    to_offsets = np.column_stack([axes, -axes @ size / 2])
    to_rays = np.vstack([[0, 0, camera.focal_length], to_offsets])  # forward, right, down
    to_north_east_down = (
        _build_rotation(camera.yaw or 0, 0, 1)
        @ _build_rotation(camera.pitch, 2, 0)
        @ _build_rotation(camera.roll, 1, 2)
    )
    north, east, down = to_north_east_down @ to_rays
    return np.stack([east, north, down / camera.altitude])


def _check_tilt(camera: Camera) -> None:
    tilt = abs((camera.pitch + 270) % 360 - 180)
    if tilt > MAX_TILT:
        raise UnusableCameraError(
            f"it is oblique: the camera is {tilt:.1f} degrees from straight down, "
            f"and the limit is {MAX_TILT:g}"
        )
    half_angle = math.degrees(math.atan(math.hypot(*camera.size) / 2 / camera.focal_length))
    if tilt + half_angle > _MAX_RAY_ANGLE:
        raise UnusableCameraError(f"its field of view of {2 * half_angle:.0f} degrees is too wide")


def apply_camera_metadata(scene: Scene, image: Image.Image) -> None:
    """Set the resolution and georeference of `scene` from the drone metadata of its `image`.

    If the metadata is insufficient, the reason is added to `scene.warnings`.
    """
    try:
        if (camera := read_camera(image)) is None:
            return
        _check_tilt(camera)
    except UnusableCameraError as reason:
        scene.warnings.append(f"has no georeference, because {reason}")
        return
    homography = compute_ground_homography(camera, scene.size)
    scene.gsd = float(compute_local_scales(homography, np.divide(scene.size, 2)))
    scene.gsd_source = CAMERA_METADATA
    if camera.position is None or camera.yaw is None:
        missing = "GPS position" if camera.position is None else "yaw"
        scene.warnings.append(f"has a resolution but no georeference, because it has no {missing}")
        return
    from rasterio.crs import CRS  # Loading GDAL would delay every detection on ordinary files.

    coefficients = tuple(homography.ravel().tolist())
    crs = CRS.from_string(WGS84)
    scene.georeference = CameraGeoreference(scene.name, crs, camera.position, coefficients)
