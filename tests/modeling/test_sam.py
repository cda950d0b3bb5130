"""SAM as a source of boxes for points."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import FIXTURE_MODEL, compute_shapely_iou, run_fred
from PIL import Image

from fred.geometry import boxes_to_corners
from fred.labels.dataset import checked, read_dataset


@pytest.mark.slow
def test_sam_fits_unfamiliar_objects_in_separate_windows():
    pytest.importorskip("transformers")
    expected = boxes_to_corners(np.array([[130.0, 90, 110, 70, 25], [790, 200, 90, 60, -50]]))
    pixels = np.random.default_rng(0).integers(90, 110, (300, 900, 3), np.uint8)
    cv2.fillPoly(pixels, expected.round().astype(np.int32), (200, 60, 160))
    Path("data").mkdir()
    Image.fromarray(pixels).save("data/a.png")
    Path("data/a.csv").write_text("x,y,class\n135,85,tent\n788,204,tent\n")
    result = run_fred(
        "convert", "data", "out", "--format", "coco", "--weights", FIXTURE_MODEL, "--sam"
    )
    assert result.status == 0, result.err
    (sample,) = checked(read_dataset("out")).samples
    assert compute_shapely_iou(sample.corners, expected).min() > 0.85
    assert "sam2.1" in Path("out/README.txt").read_text()
