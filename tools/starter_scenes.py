"""Generated scenes for the starter model: varied objects, drawn over real aerial photographs.

Objects and the unlabeled piers beside them take their texture from the same photographs as the
background, and often its brightness too. A model must therefore distinguish them by contour.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from fred.structures.sample import Sample

SIDE = 512
_BOX = np.array([[0.5, -0.5], [0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5]])  # the front edge first
_SUPERSAMPLING = 2  # objects are drawn at this scale, and then downsampled
# The range of each class's length in pixels, and of its width-to-length ratio.
_SHAPES = {
    "ship": ((14, 260), (0.1, 0.33)),
    "vehicle": ((12, 80), (0.2, 0.52)),
    "plane": ((20, 170), (0.7, 1.1)),
    "tank": ((10, 110), (1, 1)),
    "court": ((30, 240), (0.45, 0.75)),
    "pier": ((80, 420), (0.03, 0.14)),
}
_UNLABELED = "pier"


def _sample_half_contour(rng: np.random.Generator, name: str) -> np.ndarray:
    """Return (P, 2) one side of a contour in the unit box, from the front at +0.5 to the back."""
    uniform = rng.uniform
    if name == "ship":
        along = np.linspace(0, 1, 40)
        bow = np.minimum(along / uniform(0.1, 0.45), 1)
        stern = np.minimum((1 - along) / uniform(0.03, 0.3), 1)
        breadth = (1 - (1 - bow) ** uniform(1.3, 2.6)) * (1 - uniform(0, 0.8) * (1 - stern) ** 2)
        return np.column_stack([0.5 - along, breadth / 2])
    if name == "plane":
        body, root, tail = uniform(0.04, 0.08), uniform(0.05, 0.25), uniform(0.12, 0.25)
        tip, chord = root - uniform(0, 0.4), uniform(0.12, 0.3)
        wing = [(root, body), (tip, 0.5), (tip - 0.06, 0.5), (root - chord, body)]
        return np.array([(0.5, 0), (0.4, body), *wing, (-0.34, 0.04), (-0.45, tail), (-0.5, tail)])
    if name == "tank":
        angles = np.linspace(0, math.pi, 20)
        return np.column_stack([np.cos(angles), np.sin(angles)]) / 2
    nose = uniform(0.3, 0.5) if name == "vehicle" else 0.5
    return np.array([(0.5, nose), (0.44, 0.5), (-0.5, 0.5)])


class _Scene:
    """A scene's pixels and labels, while they are being drawn."""

    def __init__(self, rng: np.random.Generator, photos: Sequence[np.ndarray]) -> None:
        self.rng, self.photos = rng, photos
        self.corners: list[np.ndarray] = []
        self.classes: list[str] = []
        self.occupied = np.zeros((SIDE, SIDE), bool)
        self.shadow = rng.normal(0, 0.12, 2)  # in widths of an object
        self.is_radar = rng.random() < 0.12
        land = self.sample_texture((SIDE, SIDE), rng.uniform(0.7, 1.8))  # its real cars stay tiny
        shore = self.sample_noise(200) + 0.06 * self.sample_noise(20)
        if rng.random() < 0.6:  # a straight quay
            steps = np.linspace(-2, 2, SIDE)
            shore = rng.normal() * steps + rng.normal() * steps[:, None]
        self.water = shore > rng.normal(-0.1, 0.8)
        sea = rng.uniform(8, 85) * rng.uniform((0.4, 0.8, 0.7), (1, 1.3, 1.5))
        waves = rng.uniform(0, 9) * self.sample_noise(
            int(rng.integers(2, 6))
        ) + 4 * self.sample_noise(70)
        self.pixels = np.where(self.water[..., None], sea + waves[..., None], land).astype("f4")

    def sample_noise(self, cell: int) -> np.ndarray:
        coarse = self.rng.standard_normal((SIDE // cell + 2,) * 2, np.float32)
        return cv2.resize(coarse, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)

    def sample_texture(self, size: Sequence[int], zoom: float) -> np.ndarray:
        """Return (H, W, 3) a random crop of a photograph, enlarged by `zoom`."""
        photo = self.photos[int(self.rng.integers(len(self.photos)))]
        warp = np.column_stack([np.eye(2) * zoom, -self.rng.uniform(0, 64, 2) * zoom])
        return cv2.warpAffine(photo, warp, tuple(size), borderMode=cv2.BORDER_REFLECT).astype("f4")

    def draw_sprite(self, name: str, size: np.ndarray) -> np.ndarray:
        """Return (H, W, 4) an object that faces right, with alpha as the last channel."""
        rng, box = self.rng, np.maximum(size * _SUPERSAMPLING, 4).astype(int)
        color = rng.uniform(45, 215) + rng.normal(0, rng.choice([4, 10, 25]), 3)
        sprite = np.full((box[1], box[0], 3), color, np.float32)

        def to_polygon(half: np.ndarray) -> list[np.ndarray]:
            contour = np.concatenate([half, half[::-1] * (1, -1)])
            return [np.round((contour + 0.5) * box - 0.5).astype(np.int32)]

        def sample_color() -> list[float]:
            return (color + rng.normal(0, 50) + rng.normal(0, 12, 3)).clip(5, 255).tolist()

        half = _sample_half_contour(rng, name)
        if rng.random() < 0.5:  # a rim
            cv2.fillPoly(sprite, to_polygon(half * (0.95, rng.uniform(0.7, 0.95))), sample_color())
        max_part_count = {"ship": 9, "vehicle": 3, "pier": 2}.get(name, 1)
        for _ in range(
            rng.integers(max_part_count // 3, max_part_count + 1)
        ):  # cabins, hatches and windows
            start, length, extent = rng.uniform((-0.45, 0.02, 0.1), (0.3, 0.16, 0.45))
            fill, repeats = sample_color(), rng.integers(3, 8) if rng.random() < 0.15 else 1
            for x in start + 1.3 * length * np.arange(repeats):
                cv2.fillPoly(
                    sprite, to_polygon(np.array([(x, extent), (x + length, extent)])), fill
                )
        if name == "court":
            for scale in ((0.9, 0.85), (0.0, 0.85), tuple(rng.uniform(0.2, 0.8, 2))):
                cv2.polylines(sprite, to_polygon(half * scale), True, (230,) * 3, _SUPERSAMPLING)
        grain = self.sample_texture(box, math.exp(rng.uniform(-1, 0.8)))
        grain = 0.3 * grain + 0.7 * grain.mean(2, keepdims=True)
        contrast = rng.uniform(0.1, 0.4 if name in ("court", "tank") else 1.3)
        sprite += contrast * (grain - grain.mean())
        if self.is_radar:
            sprite = sprite * 0.6 + 130
        alpha = cv2.fillPoly(np.zeros(box[::-1], np.float32), to_polygon(half), 1)[..., None]
        output_size = np.maximum(box // _SUPERSAMPLING, 2)
        return cv2.resize(
            np.dstack([sprite * alpha, alpha]), output_size, interpolation=cv2.INTER_AREA
        )

    def add_object(self, name: str, center: np.ndarray, size: np.ndarray, angle: float) -> None:
        """Draw and label an object, unless it overlaps another or crosses the image border."""
        rotation = np.array(
            [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
        )
        corners = _BOX * size @ rotation + center
        if corners.min() < 0 or corners.max() >= SIDE:
            return
        low = np.maximum(corners.min(0) - size[1] / 3, 0).astype(int)
        high = np.minimum(corners.max(0) + size[1] / 3 + 1, SIDE).astype(int)
        window = np.s_[low[1] : high[1], low[0] : high[0]]
        sprite = self.draw_sprite(name, size)
        linear = rotation.T * size / sprite.shape[1::-1]
        shift = corners[3] - low + linear @ (0.5, 0.5) - 0.5
        layer = cv2.warpAffine(sprite, np.column_stack([linear, shift]), high - low)
        if self.occupied[window][layer[..., 3] > 0.6].any():
            return
        if name not in ("court", _UNLABELED):
            shift = shift + self.shadow * min(size[1], 25)
            shadow = cv2.warpAffine(sprite[..., 3], np.column_stack([linear, shift]), high - low)
            self.pixels[window] *= 1 - 0.6 * shadow[..., None]
        self.pixels[window] = self.pixels[window] * (1 - layer[..., 3:]) + layer[..., :3]
        self.occupied[window] |= layer[..., 3] > 0.6
        if name != _UNLABELED:
            self.corners.append(_BOX * size + center if name == "tank" else corners)
            self.classes.append(name)

    def add_group(self) -> None:
        """Add one object, or a row of them side by side. Ships may lie along a pier."""
        rng = self.rng
        center, angle = rng.uniform(0.08, 0.92, 2) * SIDE, rng.uniform(0, math.tau)
        if self.water[int(center[1]), int(center[0])]:
            name = str(rng.choice(["ship", _UNLABELED], p=[0.7, 0.3]))
        else:
            name = str(rng.choice(list(_SHAPES), p=[0.05, 0.35, 0.2, 0.15, 0.15, 0.1]))
        group_fraction = rng.random(2) ** (0.8, 1)
        along = np.array([math.cos(angle), math.sin(angle)])
        across, gap = along[::-1] * (-1, 1), float(rng.choice([0.03, 0.15, 0.5]))
        for _ in range(rng.choice([1, 1, 2, 3, 6])):
            log_min, log_max = np.log(_SHAPES[name]).T
            fraction = (group_fraction + rng.normal(0, 0.05, 2)).clip(0, 1)
            length, aspect = np.exp(log_min + fraction * (log_max - log_min))
            size = np.array([length, max(length * aspect, 4)])
            center = center + across * size[1] * (0.5 + gap)
            shifted = center + along * rng.normal(0, 0.08) * length
            self.add_object(
                name, shifted, size, angle + rng.choice([0, math.pi]) + rng.normal(0, 0.015)
            )
            center = center + across * size[1] * 0.5
            if name == _UNLABELED:
                name, group_fraction, gap = "ship", rng.uniform((0.4, 0), (1, 0.6)), 0.05

    def apply_sensor_model(self) -> np.ndarray:
        """Return 8-bit pixels with the blur and noise of a camera, or the speckle of a radar."""
        rng = self.rng
        pixels = cv2.GaussianBlur(self.pixels, (0, 0), rng.uniform(0.2, 0.9)).clip(0, 255)
        if self.is_radar:
            power = (pixels.mean(2, keepdims=True) / 255) ** 2
            pixels = np.repeat(330 * power * rng.gamma(3, 1 / 3, power.shape), 3, 2)
        pixels = pixels * rng.uniform(0.65, 1.15) + rng.normal(0, rng.uniform(0, 4), pixels.shape)
        return pixels.clip(0, 255).astype(np.uint8)


def make_scene(rng: np.random.Generator, photos: Sequence[np.ndarray]) -> tuple[np.ndarray, Sample]:
    """Return a (SIDE, SIDE, 3) RGB scene and its labels, which start at the front."""
    scene = _Scene(rng, photos)
    for _ in range(rng.integers(6, 20)):
        scene.add_group()
    names, corners = np.array(scene.classes, object), np.reshape(scene.corners, (-1, 4, 2))
    labels = Sample("", None, corners, names, np.zeros(len(names), int), names, (SIDE, SIDE))
    return scene.apply_sensor_model(), labels
