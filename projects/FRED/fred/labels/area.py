"""The labeled area: the region of an image in which every object is labeled."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from fred.geometry import compute_side_vectors
from fred.structures.sample import Sample

from .report import Report

_MAX_IMAGES = 8  # A dataset with more images is assumed to be fully labeled.
_LARGE_RASTER_SIZE = 8192  # A georeferenced raster this large may be partial in any dataset.
# Smaller images, with and without a georeference, are assumed to be fully labeled.
_MIN_RASTER_SIZE, _MIN_IMAGE_SIZE = 512, 3000
_MIN_OBJECTS = 5
# Labels are clustered if their hull's area, or their span along one axis, is within its limit.
_MAX_AREA_FRACTION, _MAX_SPAN_FRACTION = 0.35, 0.5
_SPARSE_WARNING = (
    "raster(s) with a few clustered labels, assumed to be fully labeled. If one is not, draw its "
    "labeled area in a layer named area"
)
_INFERRED_WARNING = (
    "raster(s) partially labeled, so the rest is excluded from training and scoring. To override "
    "the inferred area, draw it, or the full raster, in a layer named area"
)


def extract_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return `geometry` without the lines and sub-pixel polygons that set operations leave."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return shapely.multipolygons(parts[shapely.area(parts) > 1]) or shapely.MultiPolygon()


def get_labeled_area(sample: Sample) -> shapely.Geometry:
    """Return a sample's labeled area as a geometry, even if it is the full image."""
    image_box = sample.get_image_box()
    return image_box if sample.area is None else extract_polygons(image_box & sample.area)


def compute_labeled_fraction(samples: Sequence[Sample]) -> float:
    """Compute the fraction of the samples' pixels that lies in their labeled areas."""
    total = sum(sample.get_image_box().area for sample in samples)
    return sum(get_labeled_area(sample).area for sample in samples) / max(total, 1)


def remove_region(sample: Sample, region: shapely.Geometry) -> Sample:
    """Subtract `region` from the labeled area, and drop the objects entirely outside the rest."""
    area = extract_polygons(get_labeled_area(sample) - region)
    shapely.prepare(area)
    return replace(sample.select(shapely.intersects(area, sample.get_polygons())), area=area)


def filter_to_labeled_area(sample: Sample, report: Report) -> Sample:
    """Drop the objects outside the labeled area, and extend it over those centered in it."""
    if sample.area is None:
        return sample
    objects = sample.get_polygons()
    shapely.prepare(sample.area)
    inside = shapely.intersects(sample.area, objects)
    centered = shapely.contains_xy(sample.area, sample.corners.mean(1))
    if len(crossing := objects[centered & ~shapely.covers(sample.area, objects)]):
        sample.area = shapely.union_all([sample.area, *crossing])
    for location in sample.source_locations[~inside]:
        report.warn("object(s) outside the labeled area, skipped", location)
    return sample.select(inside)


def _compute_label_hull(sample: Sample) -> shapely.Geometry:
    """Compute the labels' convex hull, with a margin too thin to contain an unlabeled object."""
    hull = shapely.multipoints(sample.corners.reshape(-1, 2)).convex_hull
    width = np.median(np.linalg.norm(compute_side_vectors(sample.corners), axis=-1).min(1))
    return hull.buffer(width / 4, join_style="mitre", mitre_limit=2) & sample.get_image_box()


def infer_areas(
    samples: Sequence[Sample], rasters: Collection[Path | None], image_count: int, report: Report
) -> None:
    """Infer the labeled area of each raster whose labels are clustered.

    Label positions cannot distinguish a partially labeled orthomosaic from a complete scene with
    one harbor. So this applies only to a few rasters that are georeferenced or very large.

    Args:
        samples: one split. The result must not depend on which other splits a command reads.
        rasters: the images that are georeferenced, or labeled by a GIS layer.
        image_count: the number of images in all splits of the dataset.
    """
    if any(sample.has_drawn_area for sample in samples):
        return
    if any(sample.gsd and sample.image not in rasters for sample in samples):
        return  # Without a georeference, `gsd` comes from DOTA's header; DOTA is fully labeled.
    for sample in samples:
        size, is_raster = max(sample.size), sample.image in rasters
        has_scores = "score" in sample.extras  # Corrected detections cover the full image.
        is_large = size >= (_MIN_RASTER_SIZE if is_raster else _MIN_IMAGE_SIZE)
        may_be_partial = image_count <= _MAX_IMAGES or (is_raster and size >= _LARGE_RASTER_SIZE)
        if has_scores or not is_large or not may_be_partial or not len(sample.corners):
            continue
        area = _compute_label_hull(sample)
        fraction = area.area / sample.get_image_box().area
        spans = np.ptp(sample.corners.mean(1), axis=0) / sample.size
        if not fraction or (fraction > _MAX_AREA_FRACTION and spans.min() > _MAX_SPAN_FRACTION):
            continue
        if len(sample.corners) < _MIN_OBJECTS:
            report.warn(_SPARSE_WARNING, sample.image)
        else:
            sample.area = area if sample.area is None else sample.area & area
            report.warn(_INFERRED_WARNING, f"{sample.image} ({fraction:.1%})")
