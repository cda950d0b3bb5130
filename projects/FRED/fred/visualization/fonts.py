"""Rendering of text in any script to a pixel mask, with the installed fonts."""

import functools
import itertools
import math
import os
import sys
import unicodedata
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_FONT_DIRECTORIES: list[str | Path] = [
    Path(sys.base_prefix, "fonts"),  # conda's
    "/usr/share/fonts",
    "/usr/local/share/fonts",
    "~/.local/share/fonts",
    "~/.fonts",
    "/System/Library/Fonts",
    "/Library/Fonts",
    Path(os.environ.get("WINDIR", "C:/Windows"), "Fonts"),
]
_NONCHARACTER = "\U0010ffff"  # Every font draws its "missing" glyph for this.


@functools.cache
def _list_font_files() -> list[Path]:
    """Return the installed font files, with regular sans-serif fonts first."""
    directories = [Path(os.path.expanduser(directory)) for directory in _FONT_DIRECTORIES]
    files = [path for root in directories for path in sorted(root.rglob("*.[oOtT][tT][fFcC]"))]
    styles = "bold", "italic", "oblique", "light", "thin", "black", "mono", "serif"
    return sorted(files, key=lambda path: [style in path.name.lower() for style in styles])


@functools.lru_cache(32)
def _load_font(path: Path | None, size: int) -> ImageFont.FreeTypeFont:
    """Load the font at `path`, or Pillow's default font, which covers ASCII, if it is None."""
    font = ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    with suppress(OSError, ValueError):  # A variable font may start at its thinnest weight.
        font.set_variation_by_name("Regular")
    return font


@functools.cache
def find_font_file(character: str) -> Path | None:
    """Return an installed font that has `character`, or None if it is ASCII or no font has it."""
    if character.isascii():
        return None
    for path in _list_font_files():
        with suppress(OSError):  # a damaged font, or one with fixed sizes
            font = _load_font(path, 16)
            if bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER)):
                return path
    return None


def escape_unprintable(text: str) -> str:
    """Replace each character that no installed font has by its escape sequence."""
    return "".join(
        c if c.isprintable() and (c.isascii() or find_font_file(c)) else ascii(c)[1:-1]
        for c in unicodedata.normalize("NFC", text)
    )


@functools.lru_cache(1024)
def render_text_mask(text: str, size: int) -> np.ndarray:
    """Return the (H, W) opacity of one line of text, from 0 to 255."""
    runs = [
        (_load_font(path, size), "".join(run))
        for path, run in itertools.groupby(escape_unprintable(text), find_font_file)
    ]
    lefts = [0, *itertools.accumulate(math.ceil(font.getlength(run)) for font, run in runs)]
    mask = Image.new("L", (lefts[-1], round(1.3 * size)))
    for left, (font, run) in zip(lefts, runs, strict=False):
        ImageDraw.Draw(mask).text((left, size), run, 255, font, anchor="ls")
    return np.asarray(mask)
