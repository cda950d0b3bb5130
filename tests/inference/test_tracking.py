"""The tracker and the camera registration, on known motion."""

import tracemalloc

import cv2
import numpy as np
import pytest
from traffic_helpers import draw_blobs, make_texture

from fred import Detections
from fred.geometry import boxes_to_corners
from fred.imagery.video import Frame
from fred.inference.tracking.camera_motion import CameraMotion
from fred.inference.tracking.tracker import Tracker
from fred.inference.tracking.video_tracks import track_frames
from fred.structures.homography import apply_homography

SIZE, THRESHOLDS = (1000, 600), np.array([0.4, 0.4])


def make_cars(positions, scores=0.8, heading=90.0, length=40):
    count = len(positions)
    boxes = np.array([(x, y, length, 18, 90 - heading) for x, y in positions], float).reshape(-1, 5)
    columns = dict(heading=np.full(count, heading), heading_confidence=np.full(count, 0.95))
    scores, labels = np.broadcast_to(scores, count), np.zeros(count, int)
    return Detections(boxes_to_corners(boxes), scores, labels, ["car", "bus"], columns=columns)


def track_boxes(frames, interval=0.1, step=None):
    """Return the ID of each box of each frame. It is 0 while the track is tentative."""
    tracker, ids = Tracker(THRESHOLDS), []
    for number, boxes in enumerate(frames):
        update = tracker.update(boxes, number * interval, np.eye(3) if step is None else step, SIZE)
        ids.append([update.ids_by_key.get(key, 0) for key in update.keys])
    return ids


def test_track_survives_an_occlusion_with_partial_boxes():
    frames = []
    for number in range(30):  # A bridge hides x from 200 to 260.
        rear, front = 80 + 10 * number, 120 + 10 * number
        rear, front = (rear, min(front, 200)) if rear < 200 else (max(rear, 260), front)
        positions = [((rear + front) / 2, 100)] if front - rear >= 20 else []
        frames.append(make_cars(positions, length=front - rear))
    ids = track_boxes(frames)
    assert ids.count([]) >= 5 and {i for row in ids[2:] for i in row} == {1}


def test_low_scores_continue_a_track_but_start_none():
    frames = [
        make_cars([(100 + 5 * n, 100), (500, 300)], [0.8 if n < 5 else 0.3, 0.3]) for n in range(20)
    ]
    assert track_boxes(frames)[2:] == [[1, 0]] * 18


def test_flickering_false_positive_is_never_confirmed():
    frames = [make_cars([(500, 300)], 0.45 if n % 4 == 0 else 0.28) for n in range(60)]
    assert track_boxes(frames) == [[0]] * 60


@pytest.mark.parametrize("heading", [90.0, 270.0])
def test_heading_resolves_a_queue_that_advances_by_half_its_spacing(heading):
    step = 45 if heading == 90 else -45  # Successive boxes of one car do not overlap.
    frames = [
        make_cars([(400 + 90 * k + step * n, 100) for k in range(3)], heading=heading)
        for n in range(7)
    ]
    assert track_boxes(frames, interval=0.25)[2:] == [[1, 2, 3]] * 5


def test_tracks_rotate_with_the_camera():
    step = np.vstack([cv2.getRotationMatrix2D((500, 300), -40, 1), (0, 0, 1)])
    positions, frames = np.array([(700.0, 300), (700, 322), (400, 200)]), []
    for number in range(9):
        frames.append(make_cars(positions, heading=(90.0 + 40 * number) % 360))
        positions = apply_homography(step, positions)
    assert track_boxes(frames, step=step)[2:] == [[1, 2, 3]] * 7
    assert not np.any(track_boxes(frames))


def test_parked_car_keeps_its_id_for_longer_than_a_moving_one():
    frames = [
        make_cars([(500, 300), (50 + 8 * n, 100)] if not 10 <= n < 70 else []) for n in range(75)
    ]
    assert track_boxes(frames)[-1] == [1, 3]


def test_second_box_on_one_object_starts_no_track():
    frames = [make_cars([(100, 100), (108, 100)], [0.8, 0.6])] * 6
    assert track_boxes(frames)[-1] == [1, 0]


@pytest.mark.parametrize(
    ("degrees", "shift", "perspective"),
    [(2, 4, 0), (35, 20, 0), (0, 2, 1.5e-4)],
    ids=["slow", "fast", "tilt"],
)
def test_camera_motion_matches_the_true_transform(degrees, shift, perspective):
    ground, camera = make_texture((900, 900)), CameraMotion()
    crop = np.array([[1, 0, 240], [0, 1, 160], [0, 0, 1]])
    for number in range(6):
        rotation = cv2.getRotationMatrix2D((0, 0), degrees * number, 1 + number / 50)
        view = np.vstack([rotation, (0, perspective * number, 1)])
        view = crop @ view @ [[1, 0, -450 + shift * number], [0, 1, -450], [0, 0, 1]]
        first_view = view if number == 0 else first_view  # noqa: F821
        camera.update(cv2.warpPerspective(ground, view, (480, 320)), np.zeros((0, 4, 2)))
    points = np.array([(100.0, 80), (380, 240)])
    expected = apply_homography(first_view @ np.linalg.inv(view), points - 0.5) + 0.5
    assert apply_homography(camera.to_first_frame, points) == pytest.approx(expected, abs=2.5)
    assert camera.failure_count == 0


def test_camera_does_not_follow_a_convoy_on_a_plain_background():
    camera, background = CameraMotion(), np.full((160, 240, 3), 80, np.uint8)
    for number in range(5):
        boxes = [(x + 3 * number, y, 20, 10, 0) for x in range(20, 200, 40) for y in (30, 70, 110)]
        camera.update(draw_blobs(background, boxes), boxes_to_corners(np.array(boxes, float)))
    assert camera.to_first_frame == pytest.approx(np.eye(3))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_frames():
    def generate_frames():
        for number in range(500):  # A car enters every 8 frames.
            positions = [(30 * (number % 8) + 240 * k + 30, 100) for k in range(3)]
            yield (
                Frame(number, number / 5, np.zeros((*SIZE[::-1], 3), np.uint8)[::8, ::8]),
                make_cars(positions),
            )

    sizes = []
    tracemalloc.start()
    try:
        for item in track_frames(generate_frames(), THRESHOLDS, "video"):
            if item.frame.number in (120, 480):
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000
