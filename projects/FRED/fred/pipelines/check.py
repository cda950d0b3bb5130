"""`fred check`: a dataset's statistics, sample visualizations, errors and warnings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fred.evaluation.plots import plot_histograms
from fred.imagery.images import open_scene
from fred.labels.area import compute_labeled_fraction
from fred.labels.dataset import Dataset
from fred.labels.statistics import can_mark_heading, compute_histograms, format_class_table
from fred.outputs.store import Store
from fred.structures.pixel_scaling import Bands, PixelScaling
from fred.structures.sample import LabelType, Sample
from fred.visualization.previews import convert_labels_to_detections, save_visualization

_SAMPLE_COUNT = 6
_BAR_WIDTH = 40
_PROBLEMS_FILE = "problems.txt"


def _describe_dataset(dataset: Dataset, store: Store) -> Iterator[str]:
    """Yield lines of counts and histograms, and save the histograms as a plot."""
    yield f"{dataset.format} labels\n\n{format_class_table(dataset)}"
    for split, samples in dataset.splits.items():
        if partial := [sample for sample in samples if sample.area is not None]:
            yield (
                f"\nThe labeled area is {compute_labeled_fraction(samples):.1%} of {split}; "
                f"{len(partial):,} of its {len(samples):,} image(s) are partially labeled"
            )
    histograms = compute_histograms([s.select(~s.is_unsized) for s in dataset.samples])
    if not any(counts.any() for counts, _ in histograms.values()):
        store.remove("histograms.png")
        return
    for title, (counts, edges) in histograms.items():
        yield f"\n{title}"
        for count, low, high in zip(counts, edges, edges[1:], strict=False):
            bar = "#" * round(_BAR_WIDTH * count / max(counts.max(), 1))
            yield f"{low:>6g} to {high:<5g}{count:>8} {bar}"
    with store.open_output("histograms.png") as path:
        plot_histograms(path, histograms)


def _subsample(samples: list[Sample], count: int) -> list[Sample]:
    return samples[:: max(len(samples) // count, 1)][:count]


def _visualize_samples(dataset: Dataset, store: Store, scaling: PixelScaling) -> None:
    """Draw the labels on a few images, including partially labeled ones."""
    partial = _subsample([s for s in dataset.samples if s.area is not None], _SAMPLE_COUNT // 2)
    labeled = _subsample([s for s in dataset.samples if len(s.classes)], _SAMPLE_COUNT)
    samples = list({sample.name: sample for sample in partial + labeled}.values())
    for sample in samples[:_SAMPLE_COUNT]:
        # Every oriented label gets an arrow, which shows whether it encodes a heading.
        types = np.where(can_mark_heading(sample), LabelType.HEADING, sample.label_types)
        sample = replace(sample, label_types=types)
        labels = convert_labels_to_detections(sample, dataset.class_names)
        with (
            open_scene(str(sample.image), scaling) as scene,
            store.open_output(f"sample_{sample.name}.png") as path,
        ):
            save_visualization(path, scene, labels, scores=False, area=sample.area)


def write_overview(dataset: Dataset, directory: Path, bands: Bands = None) -> str:
    """Save visualizations and all errors and warnings in `directory`, and return a summary."""
    report, problems_note = dataset.report, ""
    lines: list[str] = []
    with Store(directory) as store:
        if problems := report.format_full():
            store.write_text(_PROBLEMS_FILE, problems)
            problems_note = f"; all are listed in {store.find_entry(_PROBLEMS_FILE).path}"
        else:
            store.remove(_PROBLEMS_FILE)
        if dataset.samples:
            lines += _describe_dataset(dataset, store)
        if not report.errors:
            _visualize_samples(dataset, store, PixelScaling(bands))
            lines.append(
                f"\nVisualizations are in {store.directory}. An arrow points to each oriented "
                "label's first edge; where that is a class's front, train with --heading.\n"
            )
    lines += report.notes
    lines += [f"warning: {line}" for line in report.format_summary()]
    lines += [f"error: {line}" for line in report.format_error_summary()]
    warning_count = sum(map(len, report.warnings.values()))
    lines.append(f"{len(report.errors)} error(s), {warning_count} warning(s){problems_note}")
    return "\n".join(lines)
