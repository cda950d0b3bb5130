"""Video file writers for tests."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

FPS = 10


def make_frames(frame_count=20):
    """Return (N, 48, 64, 3) noisy frames. The mean red value of frame n is 10 * n + 20."""
    noise = np.random.default_rng(0).integers(-20, 21, (frame_count, 48, 64, 1))
    colors = np.array([(10 * index + 20, 100, 40) for index in range(frame_count)])
    return (colors[:, None, None] + noise).astype(np.uint8)


def write_video(
    name,
    frames,
    codec="libx264",
    *,
    timestamps=None,
    time_base=Fraction(1, FPS),
    pixel_format="yuv420p",
    codec_options=None,
    muxer_options=None,
    sample_aspect_ratio=None,
    display_rotation=None,
    audio_seconds=0,
):
    """Encode (H, W, 3) RGB `frames`, at `timestamps` in units of `time_base`.

    Args:
        display_rotation: counterclockwise degrees, then whether to mirror left to right.
    """
    with av.open(str(name), "w", container_options=muxer_options or {}) as container:
        stream = container.add_stream(codec, FPS, codec_options or {}, time_base=time_base)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.time_base, encoder.thread_count = pixel_format, time_base, 1
        if sample_aspect_ratio:
            encoder.sample_aspect_ratio = sample_aspect_ratio
        if display_rotation:
            stream.set_display_rotation(*display_rotation)
        if audio_seconds:
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = np.zeros((1, 8000 * audio_seconds), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode(None)])
        for timestamp, pixels in zip(timestamps or range(len(frames)), frames, strict=True):
            image = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            image.pts, image.time_base = timestamp, time_base
            container.mux(stream.encode(image))
        container.mux(stream.encode(None))
    return Path(name)


def get_packet_offsets(path):
    """Return the byte offset of each video packet, in file order."""
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]
