"""Encoding of annotated frames as an MP4 file that browsers play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fred.imagery.video import Video
from fred.utils.errors import InputError
from fred.utils.resources import get_thread_count

_TIME_BASE = Fraction(1, 90_000)  # seconds; MPEG's clock, which represents common rates exactly
# Without B-frames, packets are in presentation order, so variable frame durations stay exact.
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "20", "bf": "0"}
_BT709 = 1  # the code of these primaries, transfer function and matrix in ITU-T H.273


def _letterbox_frame(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Pad the odd sides of (H, W, 3) `pixels`, and letterbox them if they have another size."""
    padding = (0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)
    pixels = np.pad(pixels, padding, "edge")
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(ImageOps.pad(Image.fromarray(pixels), (width, height)))


@contextmanager
def open_video_writer(path: Path, video: Video) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Yield a function that appends (H, W, 3) RGB pixels, at a time in seconds, to an MP4 file.

    Browsers play the result: H.264 in 8-bit 4:2:0, with the index at the start of the file.
    """
    import av

    options = {"movflags": "+faststart"}
    with av.open(str(path.absolute()), "w", "mp4", container_options=options) as container:
        fps = video.fps / video.frame_stride
        stream = container.add_stream("libx264", fps, _ENCODER_OPTIONS, time_base=_TIME_BASE)
        encoder, reformatter = stream.codec_context, av.video.reformatter.VideoReformatter()
        encoder.pix_fmt, encoder.time_base = "yuv420p", _TIME_BASE
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
        encoder.thread_count = get_thread_count()
        previous_pts = -1

        def append_frame(pixels: np.ndarray, time: float) -> None:
            nonlocal previous_pts
            if not encoder.is_open:  # 4:2:0 chroma subsampling requires even sides.
                encoder.height, encoder.width = (side + side % 2 for side in pixels.shape[:2])
            rgb = av.VideoFrame.from_ndarray(
                _letterbox_frame(pixels, encoder.width, encoder.height)
            )
            image = reformatter.reformat(
                rgb, format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
            )
            image.pts = previous_pts = max(round(time / _TIME_BASE), previous_pts + 1)
            image.time_base = _TIME_BASE
            container.mux(stream.encode(image))

        try:
            yield append_frame
            if encoder.is_open:
                container.mux(stream.encode(None))
        except av.FFmpegError as error:
            if isinstance(error, OSError):  # A full disk is not an input error.
                raise
            raise InputError(
                f"{video.name}: the annotated video cannot be encoded ({error.strerror}); "
                "use --format csv"
            ) from error
