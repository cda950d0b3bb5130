"""Every command and `Detector` on many small images, a crowded tile, and 200 classes."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from timing import Setup, measure_command, measure_seconds, print_row

from fred import Detector
from fred.engine.checkpoint import PER_CLASS_TENSORS
from fred.imagery.images import open_scene
from fred.inference.model_paths import BUNDLED_MODEL_PATH
from fred.labels.dataset import read_dataset
from fred.labels.tiling import plan_tiles
from fred.labels.writing import format_dota
from fred.modeling.model_file import read_model, write_model
from fred.structures.model_info import ModelInfo
from fred.structures.pixel_scaling import PixelScaling
from fred.structures.sample import Sample


def _write_sample(directory: Path, name: str, pixels: np.ndarray, sample: Sample) -> None:
    for subdirectory in ("images", "labelTxt"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(directory / "images" / f"{name}.jpg", quality=92)
    (directory / "labelTxt" / f"{name}.txt").write_text(format_dota(sample))


def _write_small_images(setup: Setup, directory: Path, count: int, classes: int = 0) -> Path:
    """Write `count` crops of 200 px. If `classes` > 0, assign that many classes at random."""
    rng, written_count = np.random.default_rng(0), 0
    for sample in read_dataset(setup.data / "dota-tiles/val").samples:
        pixels = open_scene(sample.image).read().values
        for tile in plan_tiles(sample, 200, 96, 1, PixelScaling())[: count - written_count]:
            left, top, right, bottom = tile.window
            if classes:
                names = rng.integers(classes, size=len(tile.classes))
                tile.classes = names.astype(str)
            _write_sample(directory, str(written_count), pixels[top:bottom, left:right], tile)
            written_count += 1
    return directory


def _write_crowded_tile(setup: Setup, directory: Path) -> Path:
    """Write the tile with the most objects, at half size and repeated 2 x 2."""
    sample = max(read_dataset(setup.work_directory / "tiles").samples, key=lambda s: len(s.classes))
    pixels, count = open_scene(sample.image).read(size=(512, 512)).values, len(sample.classes)
    crowd = sample.select(np.tile(np.arange(count), 4))
    shifts = np.repeat([(0, 0), (512, 0), (0, 512), (512, 512)], count, 0)
    crowd.corners = crowd.corners / 2 + shifts[:, None]
    _write_sample(directory, "crowd", np.tile(pixels, (2, 2, 1)), crowd)
    return directory


def _write_200_class_model(path: Path) -> Path:
    """Write the bundled network with its classes repeated under 200 names."""
    saved = read_model(BUNDLED_MODEL_PATH)
    count = len(saved.info.class_names)
    for key in PER_CLASS_TENSORS:
        saved.tensors[key] = saved.tensors[key][np.arange(200) % count]
    saved.tensors["head.classifier.bias"][count:] -= 3  # so that few of the copies give boxes
    saved.description["head"]["num_classes"] = 200
    write_model(path, saved._replace(info=ModelInfo([str(index) for index in range(200)])))
    return path


def benchmark_input_shapes(setup: Setup) -> None:
    directory = setup.work_directory
    cases = {
        "5,000 images of 200 px": (
            _write_small_images(setup, directory / "many", 5000),
            BUNDLED_MODEL_PATH,
        ),
        "A crowded tile": (_write_crowded_tile(setup, directory / "crowd"), BUNDLED_MODEL_PATH),
        "200 classes in 300 images": (
            _write_small_images(setup, directory / "classes", 300, classes=200),
            _write_200_class_model(directory / "wide.safetensors"),
        ),
    }
    for name, (data, model) in cases.items():
        output, images = directory / "out", sorted((data / "images").iterdir())
        commands = {
            "check": ["check", data, "--output", output],
            "split": ["split", data, output, "--tile-size", 256, "--overlap", 64],
            "train, 10 steps": ["train", data, "--output", output, "train.max_iter=10"],
            "detect": ["detect", data / "images", "--weights", model, "--output", output],
            "evaluate": ["evaluate", data, "--weights", model],
        }
        commands["detect, CSV only"] = [*commands["detect"], "--format", "csv"]
        for command, args in commands.items():
            print_row(f"{name}: {command}", "{:.1f} s, {:.2f} GB".format(*measure_command(*args)))
            shutil.rmtree(output, ignore_errors=True)
        detector, subset = Detector.load(model, str(setup.device)), images[:100]
        seconds = measure_seconds(lambda d=detector, paths=subset: list(map(d, paths)), 3, 1)
        print_row(f"{name}: `Detector`", f"{1000 * seconds / len(subset):.1f} ms per image")
    print_row(
        "`fred export`",
        f"{measure_command('export', '--output', directory / 'model.onnx')[0]:.1f} s",
    )
