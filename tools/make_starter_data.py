"""Write the starter model's training data, from generated scenes and two CC BY datasets.

projects/FRED/fred/bundled/README.md says where the datasets come from.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import rasterio
from starter_scenes import make_scene

from fred.labels.dataset import read_dataset
from fred.labels.writing import format_dota
from fred.utils.files import write_text

_THERMAL_CLASSES = {"Person": "person", "Bicycle": "bicycle", "Car": "vehicle"}


def read_photo(path: Path) -> np.ndarray:
    with rasterio.open(path) as file:
        return np.ascontiguousarray(file.read([1, 2, 3]).transpose(1, 2, 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="the urban tree dataset's directory of GeoTIFFs")
    parser.add_argument("thermal", type=Path, help="HIT-UAV's directory rotate_xml")
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("--scenes", type=int, default=1600, help="the number of generated scenes")
    args = parser.parse_args()

    image_directory, label_directory = args.output / "images", args.output / "labelTxt"
    image_directory.mkdir(parents=True)
    rng, photos = np.random.default_rng(0), [*map(read_photo, sorted(args.photos.glob("*.tif")))]
    for index in range(args.scenes):
        pixels, labels = make_scene(rng, photos)
        cv2.imwrite(str(image_directory / f"generated{index}.jpg"), pixels[..., ::-1])
        write_text(label_directory / f"generated{index}.txt", format_dota(labels))
    # Consecutive frames are similar, so a few hundred cover most of the variation.
    frames = read_dataset(args.thermal).samples
    usable_frames = [
        f for f in frames if len(f.classes) and set(f.classes) <= _THERMAL_CLASSES.keys()
    ]
    for index in rng.permutation(len(usable_frames))[: args.scenes // 4]:
        frame = usable_frames[index]
        names = np.array([_THERMAL_CLASSES[name] for name in frame.classes], object)
        shutil.copy(frame.image, image_directory)
        write_text(
            label_directory / f"{frame.name}.txt", format_dota(replace(frame, classes=names))
        )
