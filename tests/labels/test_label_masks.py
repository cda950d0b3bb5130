"""Run-length encoded masks, against pycocotools and the hull of their pixels."""

import tracemalloc

import numpy as np
import pytest
import shapely
from label_files import format_coco_json, format_cvat, read_label_files, write_dataset_directory
from pycocotools import mask as coco_masks

from fred.labels.dataset import read_dataset
from fred.labels.formats.rle import compute_rle_hull, decode_coco_counts
from fred.utils.errors import InputError


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 0.97, 1])
def test_rle_hull_matches_pixel_hull(density):
    rng = np.random.default_rng(0)
    for _ in range(40):
        height, width = rng.integers(1, 14, 2).tolist()
        mask = rng.random((height, width)) < density
        start, stop = np.sort(rng.integers(0, mask.size + 1, 2))
        mask.T.flat[:start] = mask.T.flat[stop:] = False
        y, x = np.nonzero(mask)
        expected = shapely.union_all(shapely.box(x, y, x + 1, y + 1)).convex_hull
        encoded = coco_masks.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
        counts = decode_coco_counts(encoded)
        by_column = compute_rle_hull(counts, width, height, column_major=True).polygon
        by_row = compute_rle_hull(counts, height, width, column_major=False).polygon[:, ::-1]
        assert shapely.Polygon(by_column).equals(expected)
        assert shapely.Polygon(by_row).equals(expected)


def test_compressed_counts_match_pycocotools():
    counts = np.random.default_rng(0).integers(1, 3_000_000, 50).tolist()
    encoded = coco_masks.frPyObjects(dict(size=[1, sum(counts)], counts=counts), 1, sum(counts))
    assert decode_coco_counts(encoded["counts"].decode()) == counts


def test_mask_memory_is_independent_of_its_size():
    side = 20_000
    mask = dict(size=[side, side], counts=[side, side * (side - 2), side])
    element = f'<mask label="ship" rle="0, {3000**2}" left="0" top="0" width="3000" height="3000"/>'
    data = write_dataset_directory(
        {
            "x.json": format_coco_json(dict(segmentation=mask)),
            "x.xml": format_cvat(element, "b.png"),
        },
        [],
    )
    tracemalloc.start()
    try:
        samples = read_dataset(data, labels_only=True).samples
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()
    assert [sample.get_polygons()[0].bounds for sample in samples] == [
        (1, 0, side - 1, side),
        (0, 0, 3000, 3000),
    ]


@pytest.mark.parametrize("image", [{}, dict(width=100, height=100), dict(width=1e5, height=1e5)])
def test_mask_size_mismatch_reports_both_sizes(image):
    mask = dict(size=[100_000, 100_000], counts=[5, 9_999_999_995])
    with pytest.raises(InputError, match=r"(?=.*100000 x 100000)(?=.*100 x 100 px)"):
        read_label_files({"x.json": format_coco_json(dict(segmentation=mask), **image)})


@pytest.mark.parametrize("counts", [[5, 5], [10_005, -5], "5:", "é", "o" * 99, ["5"], [10**30]])
def test_invalid_counts_are_rejected(counts):
    with pytest.raises(InputError, match=r"x.json, annotation 0: "):
        read_label_files(
            {"x.json": format_coco_json(dict(segmentation=dict(size=[100, 100], counts=counts)))}
        )
