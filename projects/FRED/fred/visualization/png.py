"""PNG encoding, with a marker that keeps FRED from reading its visualizations as inputs."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

_HEADER_BYTES = 33  # the signature and the IHDR chunk
_MARKER = b"\0\0\0\x0dtEXtSoftware\0FRED"  # the length, type and data of the next chunk


def encode_png(image: np.ndarray) -> bytes:
    """Encode (H, W, 3) 8-bit RGB pixels, with FRED's marker."""
    buffer, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("Software", "FRED")
    # Run-length encoding is faster than the default strategy.
    Image.fromarray(image).save(buffer, "PNG", pnginfo=info, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def is_fred_visualization(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES + len(_MARKER))[_HEADER_BYTES:] == _MARKER
