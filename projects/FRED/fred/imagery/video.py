"""Frame-by-frame video decoding with PyAV, in the display size and orientation.

PyAV is imported on first use, because loading FFmpeg would delay every detection on images.
"""

from __future__ import annotations

import itertools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from fred.utils.errors import InputError

from .containers import is_truncated
from .sources import RemoteSource, parse_source

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.video.reformatter import VideoReformatter

VIDEO_SUFFIXES = {
    *(".avi", ".m2t", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ts", ".webm"),
}
MAX_FRAME_SIDE = 16384  # pixels; the limit of the H.264 encoder
_OPTIONS = {"protocol_whitelist": "none"}
_DEFAULT_FPS = 25  # for a file that declares no frame rate


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # presentation time in seconds, from the first frame
    pixels: np.ndarray  # (H, W, 3) 8-bit RGB, with square pixels, in the display orientation


class _DecodedFrame(NamedTuple):
    number: int
    time: float
    image: VideoFrame


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Rotate and mirror (H, W, C) `pixels`, to the nearest multiple of 90 degrees.

    Args:
        matrix: (2, 2). The stored pixel (x, y) is displayed at `(x, y) @ matrix`.
    """
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(pixels[::y_step, ::x_step])


def _deinterlace_frames(frames: Iterable[_DecodedFrame]) -> Iterator[_DecodedFrame]:
    """Yield one progressive frame for each interlaced frame. All must share a size and format."""
    import av.filter

    graph, pending = av.filter.Graph(), deque[_DecodedFrame]()
    graph.threads = 1
    for frame in itertools.chain(frames, [None]):  # None flushes the filter.
        if frame is not None:
            if not graph.configured:
                image = frame.image
                source = graph.add_buffer(
                    None, image.width, image.height, image.format, time_base=image.time_base
                )
                deinterlacer = graph.add("bwdif", "mode=send_frame")
                graph.link_nodes(source, deinterlacer, graph.add("buffersink")).configure()
            pending.append(frame)
        graph.vpush(frame.image if frame else None)
        with suppress(av.BlockingIOError, av.EOFError):
            while pending:
                image = graph.vpull()
                yield pending.popleft()._replace(image=image)


def check_frame_stride(frame_stride: int) -> None:
    if not isinstance(frame_stride, int | np.integer) or frame_stride < 1:
        raise InputError(f"frame_stride must be an integer of at least 1, got {frame_stride}")


def _download_video(source: RemoteSource, stack: ExitStack) -> Path:
    """Return a local copy of `source`, which is deleted when `stack` closes."""
    from .download import download_file  # A local video does not need GDAL.

    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "video")
    download_file(source, path)
    return path


class Video:
    """An iterable of `Frame`. After the last one, a truncated or damaged file raises `InputError`.

    Args:
        source: a path, or a URL, which is downloaded to a temporary file.
        frame_stride: yield only the frames whose number is a multiple of this.

    Attributes:
        path: the local file.
        fps: the average frame rate.
        frame_count: estimated from the duration for progress bars; 0 if unknown.
    """

    def __init__(self, source: str | Path | RemoteSource, frame_stride: int = 1) -> None:
        import av

        check_frame_stride(frame_stride)
        source = parse_source(source)
        self.name, self.frame_stride = str(source), frame_stride
        with ExitStack() as stack:
            self.path = (
                _download_video(source, stack) if isinstance(source, RemoteSource) else source
            )
            try:
                # FFmpeg would parse a file name as a URL or a pattern. With no protocol allowed, a
                # playlist cannot make it open other files or URLs either.
                self._file = stack.enter_context(open(self.path, "rb"))
                container = stack.enter_context(
                    av.open(self._file, "r", container_options=_OPTIONS)
                )
            except (av.FFmpegError, OSError) as error:
                raise InputError(
                    f"{source}: cannot be read as a video ({error.strerror})"
                ) from error
            stream = cast("VideoStream | None", container.streams.best("video"))
            if stream is None or stream.codec_context is None:
                raise InputError(f"{source}: has no video stream in a supported codec")
            self._resources = stack.pop_all()
        self._container, self._stream = container, stream
        stream.codec_context.thread_count = 1  # Threaded decoders do not flag all damaged frames.
        rate = stream.average_rate or stream.guessed_rate or _DEFAULT_FPS
        self.fps = Fraction(rate.numerator, rate.denominator)
        self.frame_count = max(round((container.duration or 0) / av.time_base * self.fps), 0)
        self._damaged_count = self._first_damaged_number = 0

    def __iter__(self) -> Iterator[Frame]:
        import av

        frame_count, matrix = 0, np.eye(2, dtype=np.int32)
        reformatter = av.video.reformatter.VideoReformatter()
        try:
            for number, time, image in self._iter_progressive_frames():
                # A matrix in the bitstream is attached to one frame, and applies until the next.
                if side_data := image.side_data.get("DISPLAYMATRIX"):
                    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
                if number % self.frame_stride == 0:
                    pixels = self._convert_to_rgb(image, reformatter)
                    yield Frame(number, time, _apply_display_matrix(pixels, matrix))
                frame_count += 1
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"{self.name}: decoding failed after {frame_count} frames ({error.strerror})"
            ) from error
        if is_truncated(self._file, self._stream):
            declared_count = self._stream.frames
            total = f" of its {declared_count}" if declared_count > frame_count else ""
            raise InputError(f"{self.name}: is truncated: ends after {frame_count}{total} frames")
        if self._damaged_count:
            raise InputError(
                f"{self.name}: is damaged or truncated: {self._damaged_count} frame(s) could not "
                f"be decoded, starting near frame {self._first_damaged_number}"
            )
        if not frame_count:
            raise InputError(f"{self.name}: has no decodable frames")

    def sample_frames(self, count: int) -> Iterator[np.ndarray]:
        """Yield up to `count` evenly spaced keyframes as (H, W, 3) RGB, in the stored orientation.

        A failure ends the sample. Iterating over the video reports it.
        """
        import av

        reformatter, timestamps = av.video.reformatter.VideoReformatter(), set()
        with (
            suppress(av.FFmpegError, OSError, InputError),
            open(self.path, "rb") as file,
            av.open(file, "r", container_options=_OPTIONS) as container,
        ):
            stream = container.streams.video[self._container.streams.video.index(self._stream)]
            stream.codec_context.thread_count = 1
            for index in range(count):
                if index:
                    offset = (container.duration or 0) * index // count
                    container.seek((container.start_time or 0) + offset)
                image = next(container.decode(stream), None)
                if image is not None and image.pts not in timestamps:
                    timestamps.add(image.pts)
                    yield self._convert_to_rgb(image, reformatter)

    def _convert_to_rgb(self, image: VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
        size = self._get_display_size(image)
        rgb = reformatter.reformat(image, *size, "rgb24", interpolation="BICUBIC", threads=1)
        return rgb.to_ndarray()

    def _get_display_size(self, image: VideoFrame) -> tuple[int, int]:
        """Return the width and height of `image` with square pixels, before any rotation."""
        width = round(image.width * float(self._stream.sample_aspect_ratio or 1))
        if width < 1 or max(width, image.height) > MAX_FRAME_SIDE:
            raise InputError(
                f"{self.name}: the frame size is {width} x {image.height} px; "
                f"each side must be from 1 to {MAX_FRAME_SIDE}"
            )
        return width, image.height

    def _decode_images(self) -> Iterator[VideoFrame | None]:
        """Yield the frames in presentation order, and None for each that cannot be decoded."""
        import av

        has_keyframe = False
        for packet in self._container.demux(self._stream):
            has_keyframe |= packet.is_keyframe
            try:
                images = packet.decode()
            except av.FFmpegError:
                if has_keyframe:  # A recording of a live stream can start between keyframes.
                    yield None
            else:
                yield from (None if image.is_corrupt else image for image in images)

    def _iter_timed_frames(self) -> Iterator[_DecodedFrame]:
        """Yield the intact frames with their numbers and times, and count the damaged ones."""
        # AVI stores no presentation timestamps, and FFmpeg's estimates ignore B-frame reordering.
        uses_dts = self._container.format.name == "avi"
        time_base, interval = float(self._stream.time_base), float(1 / self.fps)
        time, previous_timestamp = None, None
        for number, image in enumerate(self._decode_images()):
            if image is None:
                if not self._damaged_count:
                    self._first_damaged_number = number
                self._damaged_count += 1
                continue
            timestamp = image.dts if uses_dts else image.pts
            if time is None:
                time = number * interval
            elif timestamp is None or previous_timestamp is None or timestamp < previous_timestamp:
                time += interval  # Timestamps restart in concatenated MPEG streams.
            else:
                time += (timestamp - previous_timestamp) * time_base
            previous_timestamp = timestamp
            if not uses_dts:
                interval = image.duration * time_base or interval
            yield _DecodedFrame(number, time, image)

    def _iter_progressive_frames(self) -> Iterator[_DecodedFrame]:
        def get_layout(frame: _DecodedFrame) -> tuple[bool, int, int, str]:
            image = frame.image
            return image.interlaced_frame, image.width, image.height, image.format.name

        for (is_interlaced, *_), frames in itertools.groupby(self._iter_timed_frames(), get_layout):
            if is_interlaced:
                yield from _deinterlace_frames(frames)
            else:
                yield from frames

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
