"""Detection of truncated video files from the byte lengths that their containers declare.

Frame counts and durations are unreliable for this: edit lists hide frames, audio can outlast the
video, and variable frame rates make counts estimates.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from av.video.stream import VideoStream

_TRANSPORT_PACKET_SIZES = 188, 192, 204  # bytes: MPEG-TS, M2TS, and MPEG-TS with error correction
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF  # written by muxers that cannot seek
_SEGMENT_ID = 0x08538067  # without the length marker bit


def _is_avi_truncated(file: BinaryIO, file_size: int) -> bool:
    riff_end = file.seek(0)
    while file.read(4) == b"RIFF":  # Files over 1 GB have several RIFF chunks.
        riff_size = int.from_bytes(file.read(4), "little")
        if riff_size == _UNKNOWN_RIFF_SIZE:
            return False
        offset, riff_end = file.tell() + 4, file.tell() + riff_size
        if riff_end > file_size:
            return True
        while file.seek(offset) + 8 <= riff_end and (chunk_id := file.read(4)) != b"idx1":
            if not any(chunk_id):
                return True
            chunk_size = int.from_bytes(file.read(4), "little")
            offset += 8 + chunk_size + chunk_size % 2
        file.seek(riff_end)
    return False


def _read_ebml_integer(file: BinaryIO) -> int | None:
    """Read a variable-length integer. Return None for the reserved value, which means unknown."""
    first_byte = file.read(1)
    byte_count = 9 - int.from_bytes(first_byte).bit_length()  # Leading zero bits give the length.
    value_mask = (1 << 7 * byte_count) - 1
    value = int.from_bytes(first_byte + file.read(byte_count - 1)) & value_mask
    return None if value == value_mask else value


def _is_matroska_truncated(file: BinaryIO, file_size: int) -> bool:
    offset, segment_end = 0, file_size
    while file.seek(offset) < segment_end:
        element_id, element_size = _read_ebml_integer(file), _read_ebml_integer(file)
        offset = file.tell() + (element_size or 0)  # An element of unknown size is entered.
        if not element_id or offset > file_size:
            return True
        if element_id == _SEGMENT_ID and element_size:
            offset, segment_end = file.tell(), offset
    return False


def is_truncated(file: BinaryIO, stream: VideoStream) -> bool:
    """Return whether `file`, which contains `stream`, ends before its container does.

    Zeros in place of a header, as an interrupted download leaves them, also count as the end.

    Call this after demuxing: it moves the file position, and fragmented MP4 is indexed as it is
    read.
    """
    file_size = file.seek(0, os.SEEK_END)
    match stream.container.format.name:
        case "avi":
            return _is_avi_truncated(file, file_size)
        case "matroska,webm":
            return _is_matroska_truncated(file, file_size)
        case "mpegts":
            return all(file_size % packet_size for packet_size in _TRANSPORT_PACKET_SIZES)
        case _:
            return any(entry.pos + entry.size > file_size for entry in stream.index_entries)
