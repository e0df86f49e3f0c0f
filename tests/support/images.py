"""Image files in many formats and modes, and files that cannot be decoded."""

import os
import struct
import zlib

import numpy as np
from PIL import Image

from support import fakes

ORIENTATION = 0x0112


def create_image_variants(directory):
    """Return, by path, the 32 × 32 pixels that a viewer displays and the tolerance for compression."""
    rows, columns = np.mgrid[:32, :32]
    rgb = np.dstack([rows * 7, columns * 7, rows * 3 + columns * 2]).astype(np.uint8)
    rgb[:8] = 255
    colour, grey = Image.fromarray(rgb), Image.fromarray(rgb[..., 2])
    opaque = Image.fromarray(np.where(rows < 8, 0, 255).astype(np.uint8))
    clear = Image.fromarray(np.where(rgb == 255, 0, rgb).astype(np.uint8))
    clear.putalpha(opaque)
    deep = rgb[..., 2].astype(np.uint16) * 257
    variants = {}

    def add_variant(name, stored, displayed, **settings):
        lossy = name.lower().endswith(".jpg") and "format" not in settings
        stored.save(directory / name, **settings, **({"quality": 100, "subsampling": 0} if lossy else {}))
        variants[str(directory / name)] = np.asarray(displayed.convert("RGB")).astype(int), 4 * lossy

    for name in ("grey.png", "grey.jpg"):
        add_variant(name, grey, grey)
    for name in ("palette.png", "palette.gif"):
        add_variant(name, colour.quantize(), colour.quantize())
    for name in ("print.tif", "print.jpg"):
        add_variant(name, colour.convert("CMYK"), colour)
    for name in ("deep.png", "deep.tif"):
        add_variant(name, Image.fromarray(deep), grey)
    add_variant("big-endian.tif", Image.frombytes("I;16B", (32, 32), deep.astype(">u2").tobytes()), grey)
    add_variant("clear.png", clear, colour)
    add_variant("clear.webp", clear, colour, lossless=True)
    add_variant("clear-grey.png", Image.merge("LA", [clear.getchannel("B"), opaque]), grey)
    add_variant(
        "clear-palette.png", clear.getchannel("B").convert("P"), Image.eval(grey, lambda v: v or 255), transparency=0
    )
    add_variant("png.jpg", colour, colour, format="PNG")
    add_variant("progressive.jpg", colour, colour, progressive=True)
    add_variant("写真 é.JPG", colour, colour)
    rotation_exif = Image.Exif()
    rotation_exif[ORIENTATION] = 6
    for suffix in ("png", "jpg", "tif", "webp"):
        add_variant(f"turned.{suffix}", colour.rotate(90), colour, exif=rotation_exif, lossless=True)
    return variants


def create_unreadable_images(directory):
    """Return, by path, a substring of the expected error."""
    jpeg, png = (fakes.draw_image(directory / name, size=(96, 96)).read_bytes() for name in ("valid.jpg", "valid.png"))
    contents = {
        "half.jpg": (jpeg[: len(jpeg) // 2], "truncated"),
        "half.png": (png[: len(png) // 2], "truncated"),
        "empty.jpg": (b"", "not an image"),
        "page.jpg": (b"<!doctype html><title>404</title>", "not an image"),
        "program.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\nshowpage\n", "PostScript"),
        "large.png": (_patch_png_size(png, 20_000, 10_001), "200 megapixels"),
        "huge.png": (_patch_png_size(png, 10**6, 10**6), "200 megapixels"),
    }
    for name, (content, _) in contents.items():
        (directory / name).write_bytes(content)
    (directory / "dangling.jpg").symlink_to("nowhere")
    os.mkfifo(directory / "pipe.jpg")
    reasons = {"dangling.jpg": "No such file", "missing.jpg": "No such file", "pipe.jpg": "not a regular file"}
    reasons |= {name: reason for name, (_, reason) in contents.items()}
    return {str(directory / name): reason for name, reason in reasons.items()}


def _patch_png_size(png, width, height):
    """Change only the header of `png`, so that a full decode would fail with another error."""
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
