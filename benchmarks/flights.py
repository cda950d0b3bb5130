"""Generated drone flights with known tracks: traffic on roads, and pans over labeled scenes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from fred.geometry import compute_long_axes, compute_rectangle_corners
from fred.imagery.images import open_scene
from fred.structures.homography import apply_homography
from fred.structures.sample import Sample

FPS = 15
GSD = 0.14  # meters per pixel of the traffic's ground
_GROUND_SIDE, _LANE_WIDTH, _CURVE_RADIUS = 1200, 26, 620  # pixels
_LENGTHS = {"small-vehicle": (4.2, 5.0), "large-vehicle": (9.0, 12.0)}  # meters
_SPRITE_MARGIN = 3  # pixels


class FlightFrame(NamedTuple):
    pixels: np.ndarray  # (H, W, 3)
    ids: np.ndarray  # (N,) of all objects, also those outside the frame
    corners: np.ndarray  # (N, 4, 2) in this frame's pixels
    from_ground: np.ndarray  # (3, 3)
    is_occluded: np.ndarray | None = None  # (N,) whether the center is hidden


def read_pixels(sample: Sample) -> np.ndarray:
    with open_scene(sample.image) as scene:
        return scene.read_rgb()


def write_video(path: Path, frames: Iterator[FlightFrame]) -> list[FlightFrame]:
    """Encode `frames` as H.264, and return them without their pixels."""
    ground_truth = []
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "veryfast", "crf": "20"})
        stream.codec_context.thread_count = 1
        for frame in frames:
            if not ground_truth:
                stream.height, stream.width = frame.pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.pixels)))
            ground_truth.append(frame._replace(pixels=np.zeros((*frame.pixels.shape[:2], 0))))
        container.mux(stream.encode(None))
    return ground_truth


def _build_view(
    center: np.ndarray, degrees: float, zoom: float, size: tuple[int, int]
) -> np.ndarray:
    """Return the (3, 3) map from the ground to a frame that is centered on `center`."""
    linear = cv2.getRotationMatrix2D((0, 0), degrees, zoom)[:, :2]
    return np.vstack([np.column_stack([linear, np.divide(size, 2) - linear @ center]), (0, 0, 1)])


def _warp_image(pixels: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    affine = matrix[:2].copy()
    affine[:, 2] += matrix[:2, :2].sum(1) / 2 - 0.5  # OpenCV's first pixel is centered on 0.
    return cv2.warpAffine(pixels, affine, size, flags=cv2.INTER_CUBIC, borderValue=(110,) * 3)


def generate_pan(sample: Sample, frame_count: int, size: tuple[int, int]) -> Iterator[FlightFrame]:
    """Fly three quarters of an ellipse over a scene, while the camera rotates by 180 degrees."""
    pixels, ids = read_pixels(sample), np.arange(len(sample.corners))
    radii = (np.subtract(sample.size, min(size)) / 2).clip(min=40) * 0.7
    for progress in np.linspace(0, 1, frame_count):
        angle = 1.5 * math.pi * progress
        center = np.divide(sample.size, 2) + radii * (math.cos(angle), math.sin(angle))
        view = _build_view(center, 180 * progress, 1, size)
        corners = apply_homography(view, sample.corners)
        yield FlightFrame(_warp_image(pixels, view, size), ids, corners, view)


def cut_sprites(samples: Sequence[Sample], rng: np.random.Generator) -> dict[str, list[np.ndarray]]:
    """Return (H, W, 3) crops of the labeled vehicles that are sharp enough, facing right."""
    sprites: dict[str, list[np.ndarray]] = {name: [] for name in _LENGTHS}
    for sample in samples:
        pixels = read_pixels(sample)
        for box, name in zip(sample.corners, sample.classes, strict=True):
            _, length, width = compute_long_axes(box)
            is_inside = (box > _SPRITE_MARGIN).all() and (box + _SPRITE_MARGIN < sample.size).all()
            if name not in _LENGTHS or not is_inside or length < 0.85 * _LENGTHS[name][0] / GSD:
                continue
            forward = box[:2].mean(0) - box[2:].mean(0)  # DOTA's first edge is the front.
            zoom = rng.uniform(*_LENGTHS[name]) / GSD / length
            size = tuple(round(side * zoom) + 2 * _SPRITE_MARGIN for side in (length, width))
            if np.hypot(*forward) > 0.9 * length and size[1] <= _LANE_WIDTH + _SPRITE_MARGIN:
                view = _build_view(
                    box.mean(0), math.degrees(math.atan2(*forward[::-1])), zoom, size
                )
                sprites[name].append(_warp_image(pixels, view, size))
    return sprites


def _locate_on_road(distance: np.ndarray | float, offset: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (..., 2) positions and directions on the curved road, `offset` px from its center."""
    angle = np.asarray(distance) / _CURVE_RADIUS
    radial = np.stack([np.sin(angle), -np.cos(angle)], -1)
    center = _GROUND_SIDE / 2, _GROUND_SIDE / 2 + _CURVE_RADIUS - 20
    return center + (_CURVE_RADIUS + offset) * radial, np.stack([np.cos(angle), np.sin(angle)], -1)


def _make_noise(rng: np.random.Generator, cell_size: int) -> np.ndarray:
    cells = rng.normal(size=(_GROUND_SIDE // cell_size + 2,) * 2).astype(np.float32)
    return cv2.resize(cells, (_GROUND_SIDE,) * 2, interpolation=cv2.INTER_CUBIC)[..., None]


def _draw_ground(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W, 3) ground, and the (H, W) mask of two footbridges that hide the road."""
    texture = 5 * _make_noise(rng, 3) + 6 * _make_noise(rng, 11)
    ground = (92, 104, 72) + _make_noise(rng, 90) * (14, 8, 8) + texture
    road, bridges = np.zeros((2, _GROUND_SIDE, _GROUND_SIDE), np.uint8)
    distances = np.arange(-900, 900, 20.0)
    cv2.polylines(
        road, [_locate_on_road(distances, 0)[0].astype(np.int32)], False, 1, 6 * _LANE_WIDTH + 14
    )
    ground = (
        np.where(road[..., None], (112, 112, 114) + texture / 4, ground)
        .clip(0, 255)
        .astype(np.uint8)
    )
    for boundary in range(-3, 4):
        points = (16 * _locate_on_road(distances, boundary * _LANE_WIDTH)[0]).astype(np.int32)
        segments = [points] if boundary % 3 == 0 else [points[n : n + 2] for n in range(0, 88, 3)]
        cv2.polylines(ground, segments, False, (190, 190, 185), 1, cv2.LINE_AA, 4)
    for distance in (-110, 130):
        ends = [_locate_on_road(distance, offset)[0].astype(int) for offset in (-130, 130)]
        cv2.line(bridges, *ends, 1, 28)
    ground[bridges > 0] = ((150, 142, 130) + texture / 2)[bridges > 0].clip(0, 255)
    return ground, bridges > 0


def get_traffic_lines() -> np.ndarray:
    """Return (3, 2, 2) counting lines across the road, in ground pixels. One is on a footbridge."""
    return np.array([[_locate_on_road(d, o)[0] for o in (-100, 100)] for d in (-110, 0, 70)])


@dataclass
class _Vehicle:
    sprite: np.ndarray
    lane: int  # from -3 to 2
    start: float  # pixels along the lane, at time 0


def _paste_sprite(
    ground: np.ndarray, sprite: np.ndarray, center: np.ndarray, axis: np.ndarray
) -> None:
    size, corner = sprite.shape[1::-1], center.astype(int) - 64
    if (corner < 0).any() or (corner + 128 > _GROUND_SIDE).any():
        return
    to_sprite = _build_view(center - corner, math.degrees(math.atan2(axis[1], axis[0])), 1, size)
    opacity = np.zeros(sprite.shape[:2], np.float32)
    opacity[1:-1, 1:-1], opacity[2:-2, 2:-2] = 0.5, 1
    affine = np.linalg.inv(to_sprite)
    colors = _warp_image(sprite, affine, (128, 128))
    affine[:2, 2] += affine[:2, :2].sum(1) / 2 - 0.5
    opacity = cv2.warpAffine(opacity, affine[:2], (128, 128))[..., None]
    patch = ground[corner[1] : corner[1] + 128, corner[0] : corner[0] + 128]
    patch[:] = patch * (1 - opacity) + colors * opacity


def generate_traffic(
    sprites: dict[str, list[np.ndarray]],
    seed: int,
    frame_count: int,
    size: tuple[int, int],
    zoom: float = 1,
) -> Iterator[FlightFrame]:
    """Film six lanes at 20 to 90 km/h, one of them stop-and-go, from a moving, rotating camera."""
    rng = np.random.default_rng(seed)
    ground, bridges = _draw_ground(rng)
    speeds = dict(zip(range(-3, 3), rng.uniform(20, 90, 6) / 3.6 / GSD, strict=True))
    speeds[2] = 15 / 3.6 / GSD
    vehicles = []
    for lane, speed in speeds.items():
        start = 600.0
        while start > -600 - speed * (frame_count / FPS + 2):
            choices = sprites["large-vehicle" if rng.random() < 0.2 else "small-vehicle"]
            sprite = choices[rng.integers(len(choices))]
            vehicles.append(_Vehicle(sprite, lane, start - sprite.shape[1] / 2))
            start -= sprite.shape[1] + 14 + speed * rng.uniform(0.6, 3)
    phases, first_angle = rng.uniform(0, math.tau, 3), rng.uniform(0, 360)
    for time in np.arange(frame_count) / FPS:
        pixels, ids, corners = ground.copy(), [], []
        for index, vehicle in enumerate(vehicles):
            lane, sign = vehicle.lane, 1 if vehicle.lane < 0 else -1
            progress = time + (1.3 * math.sin(time / 1.3) if lane == 2 else 0)
            if abs(distance := vehicle.start + speeds[lane] * progress) < 560:
                center, axis = _locate_on_road(sign * distance, (lane + 0.5) * _LANE_WIDTH)
                _paste_sprite(pixels, vehicle.sprite, center, sign * axis)
                length, width = np.subtract(vehicle.sprite.shape[1::-1], 2 * _SPRITE_MARGIN)
                corners.append(compute_rectangle_corners(center, axis, length, width))
                ids.append(index)
        pixels[bridges] = ground[bridges]
        pan = 45 * np.sin(time * np.array([0.9, 0.6]) + phases[:2]) + rng.normal(0, 0.7, 2)
        altitude = 1 + 0.06 * math.sin(time / 2 + phases[2])
        view = _build_view(_GROUND_SIDE / 2 + pan, first_angle + 12 * time, zoom / altitude, size)
        x, y = np.mean(corners, 1).astype(int).T
        corners = apply_homography(view, np.array(corners))
        yield FlightFrame(
            _warp_image(pixels, view, size), np.array(ids), corners, view, bridges[y, x]
        )
