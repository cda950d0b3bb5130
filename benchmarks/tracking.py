"""Measure tracking on generated flights, beside Ultralytics' `track`. TrackEval computes IDF1.

python benchmarks/tracking.py DATA traffic|pans [--weights FILE] [--peer yolo26n-obb.pt]
python benchmarks/tracking.py DATA time [--weights FILE]
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import flights
import numpy as np
import shapely
from flights import FlightFrame
from scipy.optimize import linear_sum_assignment
from trackeval.metrics import CLEAR, Identity

import fred
from fred.geometry import compute_polygon_iou
from fred.imagery.video import Video
from fred.inference.scale_selection import choose_video_scale
from fred.inference.video_detection import detect_in_video
from fred.labels.dataset import read_dataset
from fred.pipelines.track_counts import TrackCounter
from fred.structures.detections import Detections
from fred.structures.homography import apply_homography
from fred.structures.sample import Sample
from fred.structures.source_info import FrameInfo, SourceInfo

_TRAFFIC_SIZE, _TRAFFIC_FRAMES, _SEEDS = (640, 448), 240, (1, 2, 3)
_PAN_SIZE, _PAN_FRAMES = (512, 384), 120
_MIN_VISIBLE_FRAMES = 5  # An object counts if its center is in this many frames of a pan.
_VEHICLES = ["small-vehicle", "large-vehicle"]

# Maps a video, its ground truth and the classes to keep, to each frame's tracked boxes.
TrackFunction = Callable[[Path, list[FlightFrame], list[str] | None], list[Detections]]


def load_peer(weights: Path, directory: Path, tracker: str | None) -> TrackFunction:
    """Ultralytics does not expose the camera motion, so its boxes get the true one."""
    from baseline import load_yolo

    def track_video(
        path: Path, ground_truth: list[FlightFrame], classes: list[str] | None
    ) -> list[Detections]:
        model, results = load_yolo("n", directory, weights), []
        names = [name.replace(" ", "-") for name in model.model.names.values()]
        size = ground_truth[0].pixels.shape[1::-1]
        options = dict(imgsz=max(size), max_det=2000, stream=True, verbose=False)
        options |= dict(classes=classes and [names.index(name) for name in classes])
        options |= dict(tracker=tracker) if tracker else {}
        for number, result in enumerate(model.track(path, **options)):
            boxes = result.obb.cpu().numpy()
            detections = Detections(boxes.xyxyxyxy, boxes.conf, boxes.cls.astype(int), names)
            detections = detections[: 0 if boxes.id is None else None]
            detections.columns["track_id"] = np.array([] if boxes.id is None else boxes.id, int)
            motion = ground_truth[0].from_ground @ np.linalg.inv(ground_truth[number].from_ground)
            frame = FrameInfo(number, number / flights.FPS, motion)
            detections.source_info = SourceInfo(size=size, frame=frame)
            results.append(detections)
        return results

    return track_video


def _find_visible(frame: FlightFrame) -> np.ndarray:
    centers = frame.corners.mean(1)
    return ((centers > 0) & (centers < frame.pixels.shape[1::-1])).all(1)


def score_tracks(
    results: list[Detections], ground_truth: list[FlightFrame], ignore_occluded: bool = False
) -> tuple[dict, dict]:
    """Return TrackEval's identity and CLEAR metrics, at a polygon IoU of 0.5.

    An object whose center is outside the frame is ignored, with its box. With `ignore_occluded`,
    so is one whose center is hidden.
    """
    gt_ids, track_ids, similarities = [], [], []
    for detections in results:
        frame = ground_truth[detections.frame.number]
        ious, is_visible = np.zeros((len(frame.ids), len(detections))), _find_visible(frame)
        if ignore_occluded:
            is_visible &= ~frame.is_occluded
        shapes = shapely.STRtree(shapely.polygons(detections.corners))
        i, j = shapes.query(shapely.polygons(frame.corners))
        if len(i):
            ious[i, j] = compute_polygon_iou(frame.corners[i], detections.corners[j].astype(float))
        i, j = linear_sum_assignment(ious, maximize=True)
        kept = np.setdiff1d(np.arange(len(detections)), j[~is_visible[i] & (ious[i, j] > 0.1)])
        gt_ids.append(frame.ids[is_visible])
        track_ids.append(detections.track_ids[kept])
        similarities.append(ious[is_visible][:, kept])
    data = dict(num_timesteps=len(results), similarity_scores=similarities)
    for name, ids in (("gt", gt_ids), ("tracker", track_ids)):
        unique = np.unique(np.concatenate(ids))
        data[f"{name}_ids"] = [np.searchsorted(unique, values) for values in ids]
        data[f"num_{name}_ids"], data[f"num_{name}_dets"] = len(unique), sum(map(len, ids))
    config = {"PRINT_CONFIG": False}
    return Identity(dict(config)).eval_sequence(data), CLEAR(dict(config)).eval_sequence(data)


def count_true_crossings(ground_truth: list[FlightFrame]) -> np.ndarray:
    """Return (3, 2) crossings by line and direction. No vehicle reverses."""
    paths: dict[int, list[np.ndarray]] = {}
    for frame in ground_truth:
        centers = apply_homography(np.linalg.inv(frame.from_ground), frame.corners.mean(1))
        for vehicle, center in zip(frame.ids, centers, strict=True):
            paths.setdefault(vehicle, []).append(center)
    counts = np.zeros((3, 2), int)
    for index, line in enumerate(flights.get_traffic_lines()):
        for path in (path for path in paths.values() if len(path) > 1):
            if shapely.LineString(path).intersects(shapely.LineString(line)):
                counts[index, int(not shapely.LinearRing([*line, path[-1]]).is_ccw)] += 1
    return counts


def count_crossings(results: list[Detections], ground_truth: list[FlightFrame]) -> np.ndarray:
    lines = apply_homography(ground_truth[0].from_ground, flights.get_traffic_lines())
    counter = TrackCounter(
        results[0].class_names, None, np.zeros(0, object), shapely.linestrings(lines)
    )
    for detections in results:
        counter.add_frame(detections)
    counter.finish()
    return counter.line_counts.sum(2)


def count_tracks(results: list[Detections]) -> int:
    return len(np.unique(np.concatenate([detections.track_ids for detections in results])))


def count_objects(ground_truth: list[FlightFrame]) -> int:
    frame_counts = Counter(i for frame in ground_truth for i in frame.ids[_find_visible(frame)])
    return sum(count >= _MIN_VISIBLE_FRAMES for count in frame_counts.values())


def benchmark_traffic(
    samples: list[Sample], trackers: dict[str, TrackFunction], directory: Path
) -> None:
    sprites, totals = flights.cut_sprites(samples, np.random.default_rng(0)), {}
    for seed in _SEEDS:
        frames = flights.generate_traffic(sprites, seed, _TRAFFIC_FRAMES, _TRAFFIC_SIZE)
        ground_truth = flights.write_video(path := directory / f"traffic{seed}.mp4", frames)
        expected = count_true_crossings(ground_truth)
        for name, track_video in trackers.items():
            start = time.process_time()
            results = track_video(path, ground_truth, _VEHICLES)
            seconds = time.process_time() - start
            identity, clear = score_tracks(results, ground_truth)
            crossings = count_crossings(results, ground_truth)
            counts = dict(switches=clear["IDSW"], tracks=count_tracks(results), seconds=seconds)
            counts["objects"] = count_objects(ground_truth)
            unoccluded = score_tracks(results, ground_truth, ignore_occluded=True)[0]
            for key, metrics in (("all", identity), ("unoccluded", unoccluded)):
                counts[key] = np.array([2 * metrics["IDTP"], metrics["IDFP"] + metrics["IDFN"]])
            counts["lines"] = np.stack([crossings, expected, abs(crossings - expected)]).sum(2)
            total = totals.setdefault(name, {})
            total |= {key: total.get(key, 0) + value for key, value in counts.items()}
    for name, total in totals.items():
        print(f"| Measure | {name} |")
        for key in ("all", "unoccluded"):
            print(f"| IDF1, {key} | {100 * total[key][0] / total[key].sum():.1f} |")
        print(f"| ID switches | {total['switches']} |")
        print(f"| Tracks | {total['tracks']} of {total['objects']} |")
        for label, lines in (("open road", slice(1, 3)), ("footbridge", slice(1))):
            count, expected, errors = total["lines"][:, lines].sum(1)
            print(f"| Crossings, {label} | {count} of {expected}, error {errors / expected:.1%} |")
        print(f"| CPU seconds | {total['seconds']:.0f} |")


def benchmark_pans(
    samples: list[Sample], trackers: dict[str, TrackFunction], directory: Path
) -> None:
    print("| Scene | Objects | Tracker | Tracks | Error | IDF1 |")
    for sample in samples:
        frames = flights.generate_pan(sample, _PAN_FRAMES, _PAN_SIZE)
        ground_truth = flights.write_video(path := directory / f"{sample.name}.mp4", frames)
        expected = count_objects(ground_truth)
        for name, track_video in trackers.items():
            count = count_tracks(results := track_video(path, ground_truth, None))
            idf1 = 100 * score_tracks(results, ground_truth)[0]["IDF1"]
            error = count / expected - 1
            print(f"| {sample.name} | {expected} | {name} | {count} | {error:+.1%} | {idf1:.1f} |")


def benchmark_time(samples: list[Sample], detector: fred.Detector, directory: Path) -> None:
    """Time detection alone, and with tracking and counting, alternating frame by frame."""
    sprites = flights.cut_sprites(samples, np.random.default_rng(0))
    densest = max(samples, key=lambda sample: len(sample.corners))
    videos = {
        "traffic, 640 x 448": flights.generate_traffic(sprites, 1, 90, _TRAFFIC_SIZE),
        "traffic, 3840 x 2160": flights.generate_traffic(sprites, 1, 30, (3840, 2160), 3.5),
        f"pan over {densest.name}": flights.generate_pan(densest, 90, _PAN_SIZE),
    }

    def track_and_count(path: Path, scales: list[float]) -> Iterator[None]:
        lines = shapely.linestrings(flights.get_traffic_lines())
        counter = TrackCounter(detector.class_names, None, np.zeros(0, object), lines)
        return map(counter.add_frame, detector.track(path, scales=scales))

    print("| Video | Scale | Probe (s) | Detection (ms per frame) | With tracking | Added |")
    for name, frames in videos.items():
        frame_count = len(flights.write_video(path := directory / "timed.mp4", frames))
        with Video(path) as video:
            start = time.process_time()
            scales = choose_video_scale(detector, video, {}).scales
            probe_seconds, seconds = time.process_time() - start, np.zeros(2)
            iterators = (
                detect_in_video(detector, video, dict(scales=scales)),
                track_and_count(path, scales),
            )
            for index in [0, 1] * frame_count:
                start = time.process_time()
                next(iterators[index])
                seconds[index] += time.process_time() - start
        plain, tracked = 1000 * seconds / frame_count
        print(
            f"| {name} | {scales[0]:g} | {probe_seconds:.1f} | {plain:.0f} | {tracked:.0f} "
            f"| {tracked / plain - 1:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds dota-scenes")
    parser.add_argument("benchmark", choices=["traffic", "pans", "time"])
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--peer", type=Path, help="yolo26n-obb.pt")
    parser.add_argument("--peer-tracker", help="such as botsort.yaml (default: Ultralytics')")
    args = parser.parse_args()
    samples = read_dataset(args.data / "dota-scenes").samples
    detector = fred.Detector.load(args.weights)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if args.benchmark == "time":
            return benchmark_time(samples, detector, directory)
        trackers = {"FRED": lambda path, _, classes: list(detector.track(path, classes=classes))}
        if args.peer:
            trackers["Ultralytics"] = load_peer(args.peer, directory, args.peer_tracker)
        benchmark = benchmark_traffic if args.benchmark == "traffic" else benchmark_pans
        benchmark(samples, trackers, directory)


if __name__ == "__main__":
    main()
