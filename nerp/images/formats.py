"""Detect image formats by file content."""

import os
from functools import cache
from io import BytesIO
from typing import IO

from PIL import Image, UnidentifiedImageError

from nerp.images.pillow_settings import override_pillow_settings

JPEG_SIGNATURE = b"\xff\xd8"
PNG_SIGNATURE = b"\x89PNG"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JFIF_72_DPI_SEGMENT = b"\xff\xe0\0\x10JFIF\0\1\1\1\0\x48\0\x48\0\0"
# Pillow identifies these formats, but has no built-in decoder for them.
UNDECODABLE_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")


class RawImagePath(str):
    """The path of an image to decode as the papers' code does, ignoring EXIF orientation and transparency."""

    __slots__ = ()


def peek_header(file: IO[bytes]) -> bytes:
    """Return the first 32 bytes of `file`, and rewind it."""
    file.seek(0)
    header = file.read(32)
    file.seek(0)
    return header


def open_image(file: IO[bytes]) -> Image.Image:
    """Open `file` lazily, as `Image.open` does, with support for HEIF."""
    header = peek_header(file)
    if header[4:8] == b"ftyp":
        _register_heif()
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        if not header.startswith(JPEG_SIGNATURE):
            raise
    # Pillow rejects a JPEG with a corrupt EXIF resolution, which it reads only if no JFIF segment specifies one.
    file.seek(len(JPEG_SIGNATURE))
    return Image.open(BytesIO(JPEG_SIGNATURE + JFIF_72_DPI_SEGMENT + file.read()))


def is_image(path: str) -> bool:
    # This runs for up to millions of paths, and constructing a `Path` is slow.
    if not os.path.isfile(path):  # noqa: PTH113 - opening a FIFO would block
        return False
    try:
        with open(path, "rb") as file, override_pillow_settings():  # noqa: PTH123
            return peek_header(file).startswith(TIFF_SIGNATURES) or open_image(file).format not in UNDECODABLE_FORMATS
    except Exception as error:  # Pillow's plugins raise arbitrary exceptions for other content
        return isinstance(error, Image.DecompressionBombError)


@cache
def _register_heif() -> None:
    from pi_heif import register_heif_opener

    Image.init()  # so that Pillow's AVIF plugin, which reads the same container, takes precedence
    register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
