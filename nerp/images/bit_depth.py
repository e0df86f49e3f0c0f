"""Convert high-bit-depth and multiband images to 8 bits, since Pillow clips or rejects them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from nerp.images.formats import PNG_SIGNATURE, TIFF_SIGNATURES, open_image, peek_header
from nerp.utils.arrays import Pixels

Samples = NDArray[Any]  # [H, W, bands]

HIGH_DEPTH_MODES = ("I", "F")  # the prefixes of Pillow's modes with more than 8 bits per sample
PNG_BIT_DEPTH_FIELD = slice(24, 25)
STRIP_PIXELS = 1 << 18
MAX_VALID_MAGNITUDE = 1e30  # larger floats are no-data markers


@dataclass(frozen=True)
class HighDepthImage:
    """An image of which only the header has been read."""

    size: tuple[int, int]
    bytes_per_pixel: int
    load: Callable[[], Image.Image]  # decodes it to 8 bits


def open_high_depth_image(file: IO[bytes]) -> HighDepthImage | None:
    """Read the header of `file` if it is a high-bit-depth or multiband TIFF or PNG, and return None otherwise."""
    header = peek_header(file)
    if header.startswith(TIFF_SIGNATURES):
        return _open_tiff(file)
    if header.startswith(PNG_SIGNATURE) and header[PNG_BIT_DEPTH_FIELD] == bytes([16]):
        return _open_png(file)
    return None


def to_8_bit(samples: Samples, *, nodata: float = math.nan, inverted: bool = False) -> Image.Image:
    """Convert grayscale or RGB `samples`, with an optional alpha band. Samples that equal `nodata` become black."""
    color_band_count = 3 if samples.shape[2] >= 3 else 1
    pixels: Pixels = np.empty(samples.shape, np.uint8)

    color = samples[..., :color_band_count]
    minimum, maximum = _find_value_range(color, nodata)
    black, white = _select_display_range(minimum, maximum, samples.dtype)
    if inverted:
        black, white = white, black
    _scale_samples(color, pixels[..., :color_band_count], black, white, nodata)

    if samples.shape[2] > color_band_count:
        alpha = samples[..., color_band_count:]
        _, max_alpha = _find_value_range(alpha, math.nan)
        opaque = _infer_full_scale(max_alpha, samples.dtype)
        _scale_samples(alpha, pixels[..., color_band_count:], 0, opaque, math.nan)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def split_into_strips(width: int, height: int) -> list[slice]:
    """Return row slices of a `width` × `height` image, for converting it without full-size temporary arrays."""
    strip_height = max(1, STRIP_PIXELS // max(1, width))
    return [slice(top, min(top + strip_height, height)) for top in range(0, height, strip_height)]


def _select_display_range(minimum: float, maximum: float, dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return the values for black and white: the bit depth's range, or `minimum` and `maximum` if it fits badly."""
    full_scale = _infer_full_scale(maximum, dtype)
    needs_stretch = minimum < 0 or maximum < full_scale / 4 or maximum - minimum < full_scale / 32
    if needs_stretch and minimum < maximum and dtype != np.uint8:
        return minimum, maximum
    return 0, full_scale


def _infer_full_scale(maximum: float, dtype: np.dtype[Any]) -> float:
    """Return the top value of the smallest of 8, 10, 12... bits that fits `maximum`, or 1 for floats up to 1."""
    is_float = np.issubdtype(dtype, np.floating)
    if is_float and maximum <= 1:
        return 1
    required_bits = math.ceil(max(maximum, 0)).bit_length()
    bit_depth = max(8, 2 * math.ceil(required_bits / 2))
    return 2**bit_depth - 1 if is_float else min(2**bit_depth - 1, np.iinfo(dtype).max)


def _find_value_range(samples: Samples, nodata: float) -> tuple[float, float]:
    height, width = samples.shape[:2]
    extrema: list[float] = []
    for rows in split_into_strips(width, height):
        values = samples[rows][_is_valid(samples[rows], nodata)]
        if values.size:
            extrema += [float(values.min()), float(values.max())]
    return min(extrema, default=0), max(extrema, default=0)


def _scale_samples(samples: Samples, output: Pixels, black: float, white: float, nodata: float) -> None:
    """Write `samples` to `output`, mapping `black` to 0 and `white` to 255."""
    height, width = samples.shape[:2]
    for rows in split_into_strips(width, height):
        values = np.where(_is_valid(samples[rows], nodata), samples[rows].astype(np.float64), black)
        output[rows] = ((values - black) * (255 / (white - black))).round().clip(0, 255)


def _is_valid(samples: Samples, nodata: float) -> NDArray[np.bool_]:
    return (np.abs(samples.astype(np.float64)) < MAX_VALID_MAGNITUDE) & (samples != nodata)


def _open_png(file: IO[bytes]) -> HighDepthImage:
    header = open_image(file)

    def load_png() -> Image.Image:
        from imagecodecs import png_decode

        file.seek(0)
        image = to_8_bit(np.atleast_3d(png_decode(file.read())))
        image.info = {key: value for key, value in header.info.items() if key != "transparency"}
        return image

    return HighDepthImage(header.size, 2 * len(header.getbands()), load_png)


def _open_tiff(file: IO[bytes]) -> HighDepthImage | None:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    page = TiffFile(file, name="image").pages.first
    band_count = page.samplesperpixel
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    has_alpha = not {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}.isdisjoint(page.extrasamples[-1:])
    color_band_count = 3 if is_rgb else band_count - has_alpha
    is_standard = page.dtype is None or (page.dtype.itemsize == 1 and (is_rgb or color_band_count == 1))
    if is_standard or page.photometric > PHOTOMETRIC.RGB:  # Pillow also handles palettes and CMYK
        return None

    def load_tiff() -> Image.Image:
        if color_band_count not in (1, 3):
            raise ValueError(f"a TIFF of {color_band_count} bands that does not specify which are red, green and blue")
        planes = page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 24)[:, 0]  # [planes, H, W, bands per plane]
        samples = np.moveaxis(planes[..., 0], 0, 2) if len(planes) > 1 else planes[0]
        includes_alpha = has_alpha and band_count == color_band_count + 1
        image = to_8_bit(
            samples[..., : color_band_count + includes_alpha],
            nodata=page.nodata if "GDAL_NODATA" in page.tags else math.nan,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
        )
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return image

    pixel_count = max(1, page.imagewidth * page.imagelength)
    return HighDepthImage((page.imagewidth, page.imagelength), math.ceil(page.nbytes / pixel_count), load_tiff)
