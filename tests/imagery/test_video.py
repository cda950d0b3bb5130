"""Decoding video, and `fred detect` on video."""

import os
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import make_image
from output_helpers import SIZE, detect_with_fixture, read_csv, run_detect, save_image
from video_helpers import FPS, get_packet_offsets, make_frames, write_video

from fred import InputError
from fred.imagery.video import Video

LOSSLESS = dict(codec="libx264rgb", pixel_format="rgb24", codec_options={"qp": "0"})
FASTSTART = dict(muxer_options={"movflags": "faststart"})
CONTAINERS = {
    "h264.mp4": FASTSTART,
    "mpeg4.mov": dict(codec="mpeg4", codec_options={"g": "1"}, **FASTSTART),
    "fragmented.mp4": dict(muxer_options={"movflags": "frag_keyframe+empty_moov"}),
    "h264.mkv": {},
    "live.mkv": dict(muxer_options={"live": "1"}),
    "vp8.webm": dict(codec="libvpx", codec_options={"g": "1"}),
    "h264.avi": {},
    "mjpeg.avi": dict(codec="mjpeg", pixel_format="yuvj420p"),
    "h264.ts": {},
    "h264.m2ts": {},
    "h264.MTS": {},
}


def read_frames(path):
    """Return the numbers, the times and the pixels of all frames."""
    with Video(path) as video:
        return tuple(zip(*video, strict=True))


def read_centers(path):
    """Return the (N, 2) box centers of the first frame in a CSV file, sorted by x."""
    rows = [row for row in read_csv(path) if row["frame"] == "0"]
    corners = [[(float(row[f"x{i}"]), float(row[f"y{i}"])) for i in "1234"] for row in rows]
    return np.array(sorted(np.mean(corners, 1).tolist()))


@pytest.mark.parametrize("name", CONTAINERS)
def test_frames_have_numbers_times_and_rgb_pixels(name):
    frames = make_frames()
    path = write_video(name, frames, **CONTAINERS[name]).rename(f"flight!%03d;{name}")
    numbers, times, pixels = read_frames(path)
    assert numbers == tuple(range(20)) and np.allclose(times, np.arange(20) / FPS)
    assert np.abs(np.mean(pixels, (1, 2)) - frames.mean((1, 2))).max() < 6


@pytest.mark.parametrize("name", CONTAINERS)
def test_truncation_inside_the_last_frame_is_reported(name):
    path = write_video(name, make_frames(), **CONTAINERS[name])
    path.write_bytes(path.read_bytes()[: get_packet_offsets(path)[-1] + 15])
    with pytest.raises(InputError, match=rf"{name}: is truncated: ends after 1\d\b"):
        read_frames(path)


@pytest.mark.parametrize("name", ["h264.mp4", "fragmented.mp4", "h264.mkv", "mjpeg.avi"])
def test_truncation_between_frames_is_reported(name):
    path = write_video(name, make_frames(), **CONTAINERS[name])
    path.write_bytes(path.read_bytes()[: get_packet_offsets(path)[-1]])
    with pytest.raises(InputError, match="is truncated: ends after 19"):
        read_frames(path)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "mjpeg.avi"])
def test_a_zero_filled_tail_is_reported(name):
    path = write_video(name, make_frames(), **CONTAINERS[name])
    data = path.read_bytes()
    path.write_bytes(data[: get_packet_offsets(path)[10]].ljust(len(data), b"\0"))
    with pytest.raises(InputError, match="truncated"):
        read_frames(path)


def test_decoding_continues_after_a_damaged_frame():
    path = write_video("a.avi", make_frames(), **CONTAINERS["mjpeg.avi"])
    data, (start, end) = bytearray(path.read_bytes()), get_packet_offsets(path)[5:7]
    data[start : end - 16] = bytes(end - 16 - start)
    path.write_bytes(data)
    times = {}
    with Video(path) as video, pytest.raises(InputError, match=r"damaged.* 1 frame.* frame 5$"):
        for frame in video:
            times[frame.number] = frame.time
    assert times == pytest.approx({number: number / FPS for number in range(20) if number != 5})


def test_frames_hidden_by_an_edit_list_are_not_truncation():
    frames = make_frames()
    _, times, pixels = read_frames(write_video("a.mp4", frames, timestamps=range(-15, 5)))
    assert np.allclose(times, np.arange(5) / FPS)
    assert np.abs(np.mean(pixels, (1, 2)) - frames[15:].mean((1, 2))).max() < 6


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi", "a.ts"])
def test_longer_audio_is_not_truncation(name):
    assert len(read_frames(write_video(name, make_frames(7), audio_seconds=3))[0]) == 7


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi"])
def test_a_vendor_trailer_is_not_truncation(name):
    path = write_video(name, make_frames(7))
    path.write_bytes(path.read_bytes() + b"camera telemetry" * 4)
    assert len(read_frames(path)[0]) == 7


def test_concatenated_streams_keep_their_sizes_and_increasing_times():
    frames = make_frames(10)
    parts = write_video("a.ts", frames), write_video("b.ts", frames.swapaxes(1, 2))
    Path("joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    _, times, pixels = read_frames("joined.ts")
    assert np.allclose(times, np.arange(20) / FPS)
    assert [item.shape[:2] for item in pixels] == [(48, 64)] * 10 + [(64, 48)] * 10
    detect_with_fixture("joined.ts")
    assert np.shape(read_frames("out/joined.boxes.mp4")[2]) == (20, 48, 64, 3)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_applied(degrees, is_mirrored):
    frames = make_frames(2)
    path = write_video("a.mp4", frames, display_rotation=(degrees, is_mirrored), **LOSSLESS)
    expected = np.rot90(frames, degrees // 90, (1, 2))
    assert np.array_equal(read_frames(path)[2], expected[:, :, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize("display_rotation", [None, (90, False)])
@pytest.mark.parametrize("ratio", [Fraction(4, 3), Fraction(1, 2)])
def test_non_square_pixels_give_the_same_objects(ratio, display_rotation):
    pixels = make_image(SIZE)
    stored = cv2.resize(pixels, (int(SIZE[0] / ratio), SIZE[1]), interpolation=cv2.INTER_CUBIC)
    options = dict(display_rotation=display_rotation, **LOSSLESS)
    write_video("square.mp4", [pixels], **options)
    write_video("anamorphic.mp4", [stored], sample_aspect_ratio=ratio, **options)
    detect_with_fixture("square.mp4", "anamorphic.mp4", "--format", "csv")
    expected, actual = read_centers("out/square.csv"), read_centers("out/anamorphic.csv")
    assert len(actual) == len(expected) >= 3
    assert np.linalg.norm(actual[:, None] - expected, axis=2).min(0).max() < 1.5


def test_interlaced_motion_is_deinterlaced():
    fields = np.zeros((10, 48, 96, 3), np.uint8)
    for index, field in enumerate(fields):
        field[:, 8 * index : 8 * index + 8] = 255
    frames = fields[::2].copy()
    frames[:, 1::2] = fields[1::2, 1::2]
    options = {"flags": "+ildct+ilme", "x264-params": "tff=1", "qp": "5"}
    _, times, pixels = read_frames(write_video("a.mts", frames, codec_options=options))
    assert np.allclose(times, np.arange(5) / FPS)
    assert np.abs(np.diff(np.array(pixels, float), axis=1)).mean() < 5  # 42 with comb artifacts


def test_detect_writes_a_table_and_an_annotated_video(detector):
    frames = [np.zeros((160, 224, 3), np.uint8), make_image(SIZE), make_image(SIZE, 6)]
    write_video("flight.mp4", frames, **LOSSLESS)
    detect_with_fixture("flight.mp4", "--resume")
    rows = read_csv("out/flight.csv")
    assert {(row["frame"], row["time"]) for row in rows} == {("1", "0.1"), ("2", "0.2")}
    annotated = read_frames("out/flight.boxes.mp4")[2]
    for number, (pixels, drawn) in enumerate(zip(frames, annotated, strict=True)):
        scores = [float(row["score"]) for row in rows if row["frame"] == str(number)]
        assert scores == pytest.approx(detector(pixels).scores, abs=1e-4)
        assert (cv2.absdiff(pixels, drawn).max() > 60) == bool(scores)
    assert "0 image(s) done, 1 skipped" in detect_with_fixture("flight.mp4", "--resume")
    latin1_name = os.fsdecode(b"caf\xe9")
    detect_with_fixture("flight.mp4", "--output", latin1_name)
    assert (
        Path(latin1_name, "flight.boxes.mp4").read_bytes()
        == Path("out/flight.boxes.mp4").read_bytes()
    )
    assert "formats of a video" in run_detect("flight.mp4", "--format", "yolo").err


def test_the_annotated_video_is_h264_for_browsers():
    color = 200, 60, 40
    write_video("odd.mkv", np.full((3, 47, 63, 3), color, np.uint8), **LOSSLESS)
    detect_with_fixture("odd.mkv", "--score", "1")
    data = Path("out/odd.boxes.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open("out/odd.boxes.mp4") as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.name, decoder.profile, decoder.pix_fmt) == ("h264", "High", "yuv420p")
        assert container.duration == 3 * av.time_base // FPS
    pixels = np.array(read_frames("out/odd.boxes.mp4")[2], int)
    assert pixels.shape == (3, 48, 64, 3) and np.abs(pixels - color).max() <= 4


@pytest.mark.parametrize(
    ("name", "time_base", "timestamps"),
    [
        ("slow_motion.mov", Fraction(1, 105611), [0, 500, 1000, 1500]),
        ("variable.mp4", Fraction(1, 1000), [0, 33, 50, 2000]),
        ("late_start.mkv", Fraction(1, 1000), [5000, 5004, 5500, 5510]),
        ("time_lapse.mp4", Fraction(1, 10), [0, 600, 1200, 1800]),
    ],
)
def test_outputs_keep_the_timestamps_of_the_input(name, time_base, timestamps):
    options = dict(timestamps=timestamps, time_base=time_base, codec_options={"bf": "0"})
    path = write_video(name, [make_image(SIZE)] * 4, **options)
    detect_with_fixture(path)
    expected = [float((item - timestamps[0]) * time_base) for item in timestamps]
    times = {row["frame"]: float(row["time"]) for row in read_csv(f"out/{path.stem}.csv")}
    assert list(times.values()) == pytest.approx(expected, abs=1e-4)
    assert read_frames(f"out/{path.stem}.boxes.mp4")[1] == pytest.approx(expected, abs=1e-4)


def test_bad_videos_do_not_abort_a_batch():
    frames = [make_image(SIZE, seed) for seed in range(3)]
    write_video("valid.m2ts", frames)
    path = write_video("truncated.mp4", frames, "mpeg4", **FASTSTART)
    path.write_bytes(path.read_bytes()[: get_packet_offsets(path)[-1]])
    write_video("wide.mp4", frames, sample_aspect_ratio=Fraction(100))
    Path("text.mp4").write_text("no video")
    Path("empty.mkv").touch()
    Path("playlist.ts").write_text("ffconcat version 1.0\nfile valid.m2ts\n")
    messages = {
        "truncated.mp4": "is truncated: ends after 2 of its 3 frames",
        "wide.mp4": "the frame size is 22400 x 160 px",
        **dict.fromkeys(("text.mp4", "empty.mkv", "playlist.ts"), "cannot be read as a video"),
    }
    result = run_detect(*messages, "valid.m2ts", save_image("image.png"))
    assert result.status == 1
    for name, message in messages.items():
        assert f"{name}: {message}" in result.err
    assert {path.name for path in Path("out").glob("[!.]*")} == {
        *("valid.csv", "valid.boxes.mp4", "truncated.csv", "truncated.boxes.mp4"),
        *("image.csv", "image.png", "tracks.csv", "failed.txt"),
    }
    assert {row["frame"] for row in read_csv("out/truncated.csv")} == {"0", "1"}
    assert len(read_frames("out/truncated.boxes.mp4")[0]) == 2
