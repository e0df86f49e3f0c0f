"""High-bit-depth, multiband, HEIF and corrupt images, compared with their 8-bit equivalents."""

import io
import struct
from base64 import b64decode
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from nerp.images.decode import get_decoding_variant, read_image
from nerp.images.formats import RawImagePath
from nerp.utils.unreadable import Unreadable
from support.images import ORIENTATION

ROWS, COLUMNS = np.mgrid[:24, :32]
RGB = np.dstack([ROWS * 7 + 20, COLUMNS * 7 + 9, ROWS * 3 + COLUMNS * 4 + 30]).astype(np.uint8)
GRAY = RGB[..., 2]
DEPTH_CONVERTERS = {
    "unit float": lambda pixels: (pixels / 255).astype(np.float32),
    "half": lambda pixels: (pixels / 255).astype(np.float16),
    "double": lambda pixels: pixels / 255,
    "float to 255": lambda pixels: pixels.astype(np.float32),
    "8 in 16": lambda pixels: pixels.astype(np.uint16),
    "10 in 16": lambda pixels: pixels.astype(np.uint16) * 4,
    "12 in 16": lambda pixels: pixels.astype(np.uint16) * 16,
    "16": lambda pixels: pixels.astype(np.uint16) * 257,
    "signed 16": lambda pixels: pixels.astype(np.int16) * 128,
    "8 in 32": lambda pixels: pixels.astype(np.int32),
    "32": lambda pixels: pixels.astype(np.uint32) * 0x01010101,
}
# Red above blue, stored rotated as by a phone camera. It is inlined because pi-heif has no encoder.
HEIC = b64decode(
    "AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAaBtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAA"
    "AERAAAIAAQAAAAABxAABAAAAAAAAAC4AAgAAAAAB8gABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZl"
    "AgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA32lwcnAAAAC/aXBjbwAAAHdodmNDAQQIAAAAnjgAAAAAHvAA/P/4+AAADwNgAAEAF0ABDAH/"
    "/wQIAAADAJ44AAADAAAeugJAYQABACpCAQEECAAAAwCeOAAAAwAAHpAEECCy3UklNc3AQ0GBAAADABkAAAMAAQhiAAEACEQBwXKGDAIkAAAAE2Nv"
    "bHJuY2x4AAEADQAGgAAAABRpc3BlAAAAAAAAAEAAAABAAAAAEHBpeGkAAAAAAwgICAAAAAlpcm90AwAAABhpcG1hAAAAAAAAAAEAAQWBAgMEhQAA"
    "ABppcmVmAAAAAAAAAA5jZHNjAAIAAQABAAAAWm1kYXQAAAAqKAGvBjha/P03+Hh///6TMeh/oZ+bFL+7knpf7UYX//s6ofHxhpX/h1/gAAAABkV4"
    "aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def encode_tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def encode_with_pillow(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def assert_decodes_to(source, expected, tolerance=1):
    image = read_image(source)
    assert not isinstance(image, Unreadable), image.reason
    expected = np.broadcast_to(np.atleast_3d(expected), (*expected.shape[:2], 3))
    np.testing.assert_allclose(np.asarray(image).astype(int), expected, rtol=0, atol=tolerance)


@pytest.fixture
def rotated_exif():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return exif


@pytest.mark.parametrize("convert_depth", DEPTH_CONVERTERS.values(), ids=DEPTH_CONVERTERS)
def test_high_depth_tiff_converts_to_8_bit(convert_depth):
    samples = convert_depth(RGB)
    planes = samples.transpose(2, 0, 1)
    assert_decodes_to(encode_tiff(convert_depth(GRAY)), GRAY)
    assert_decodes_to(encode_tiff(samples, photometric="rgb", compression="lzw", byteorder=">"), RGB)
    assert_decodes_to(encode_tiff(planes, photometric="rgb", planarconfig="separate", tile=(16, 16)), RGB)
    assert_decodes_to(encode_tiff(samples, photometric="minisblack", planarconfig="contig"), RGB)  # as GDAL writes


@pytest.mark.parametrize("depth", ["8 in 16", "12 in 16", "16"])
def test_high_depth_png_converts_to_8_bit(depth):
    assert_decodes_to(imagecodecs.png_encode(DEPTH_CONVERTERS[depth](RGB)), RGB)
    assert_decodes_to(encode_with_pillow(DEPTH_CONVERTERS[depth](GRAY), "PNG"), GRAY)


@pytest.mark.parametrize("depth", ["8 in 16", "12 in 16", "16", "unit float"])
def test_high_depth_pillow_image_converts_to_8_bit(depth):
    assert_decodes_to(Image.fromarray(DEPTH_CONVERTERS[depth](GRAY)), GRAY)


@pytest.mark.parametrize(
    ("black", "white", "dtype"),
    [(-1, 1, "f4"), (0, 1.02, "f4"), (0, 0.001, "f4"), (0.5, 9, "f4"), (290, 300, "f4"), (-1000, 2000, "i2")],
)
def test_nonstandard_value_range_is_stretched(black, white, dtype):
    gradient = (COLUMNS * 255 / 31).round()
    samples = black + gradient / 255 * (white - black)
    assert_decodes_to(encode_tiff(samples.astype(dtype)), gradient)


def test_nodata_is_black_and_excluded_from_range():
    samples = DEPTH_CONVERTERS["unit float"](GRAY)
    samples[0, :4] = [np.nan, np.inf, -3.4e38, -9999]
    expected = GRAY.copy()
    expected[0, :4] = 0
    gdal_nodata_tag = (42113, "s", 0, "-9999")
    assert_decodes_to(encode_tiff(samples, extratags=[gdal_nodata_tag]), expected)
    assert_decodes_to(encode_tiff(np.full((4, 4), np.nan, np.float32)), np.zeros((4, 4)))


def test_high_depth_alpha_is_composited_on_white():
    samples = DEPTH_CONVERTERS["16"](np.dstack([RGB, np.where(ROWS < 8, 0, 255)]))
    expected = np.where(ROWS[..., None] < 8, 255, RGB)
    assert_decodes_to(encode_tiff(samples, photometric="rgb", extrasamples=["unassalpha"]), expected)
    assert_decodes_to(imagecodecs.png_encode(samples), expected)
    assert_decodes_to(encode_tiff(samples, photometric="rgb", extrasamples=["unspecified"]), RGB)  # such as infrared


def test_high_depth_orientation_is_applied(rotated_exif):
    samples = DEPTH_CONVERTERS["16"](np.rot90(GRAY))
    assert_decodes_to(encode_tiff(samples, extratags=[(ORIENTATION, "H", 1, 6)]), GRAY)
    assert_decodes_to(encode_with_pillow(samples, "PNG", exif=rotated_exif), GRAY)


def test_high_depth_miniswhite_tiff_is_inverted():
    assert_decodes_to(encode_tiff(DEPTH_CONVERTERS["16"](255 - GRAY), photometric="miniswhite"), GRAY)


@pytest.mark.parametrize(("band_count", "dtype"), [(2, "f4"), (4, "u2"), (5, "u1"), (13, "u2")])
def test_multispectral_tiff_is_unreadable(band_count, dtype):
    expected = f"a TIFF of {band_count} bands that does not specify which are red, green and blue"
    for layout, shape in {"contig": (8, 8, band_count), "separate": (band_count, 8, 8)}.items():
        content = encode_tiff(np.ones(shape, dtype), photometric="minisblack", planarconfig=layout)
        assert read_image(content).reason == expected


def test_heic_decodes_upright_without_breaking_avif():
    assert_decodes_to(HEIC, np.repeat([[[200, 40, 40]] * 64, [[40, 40, 200]] * 64], 32, axis=0), tolerance=8)
    assert_decodes_to(encode_with_pillow(RGB, "AVIF", quality=100, subsampling="4:4:4"), RGB, tolerance=3)
    assert isinstance(read_image(HEIC[:480]), Unreadable)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_image_with_corrupt_exif_decodes(image_format):
    def encode_with_exif(exif):
        return encode_with_pillow(RGB, image_format, exif=b"Exif\0\0" + exif)

    orientation_entry = struct.pack("<HHII", ORIENTATION, 3, 1, 6)
    string_resolution_entry = struct.pack("<HHI4s", 282, 2, 3, b"72")  # it must be a rational
    exif = b"II*\0\x08\0\0\0\x02\0" + orientation_entry + string_resolution_entry + bytes(4)
    unrotated = np.asarray(read_image(encode_with_pillow(RGB, image_format)))
    assert_decodes_to(encode_with_exif(exif), np.rot90(unrotated, -1), tolerance=0)
    assert_decodes_to(encode_with_exif(b"garbage, and no TIFF"), unrotated, tolerance=0)
    rng = np.random.default_rng(0)
    for _ in range(100):
        corrupt_exif = np.frombuffer(exif, np.uint8).copy()
        corrupt_exif[rng.integers(len(exif), size=3)] = rng.integers(16, size=3)
        assert sorted(read_image(encode_with_exif(corrupt_exif.tobytes())).size) == [24, 32]


@pytest.mark.filterwarnings("ignore")
def test_corrupt_high_depth_file_decodes_or_is_unreadable():
    rng = np.random.default_rng(0)
    samples = DEPTH_CONVERTERS["16"](RGB[:6, :6])
    for content in (encode_tiff(samples), encode_tiff(samples, compression="lzw"), imagecodecs.png_encode(samples)):
        for _ in range(30):
            length = rng.choice([len(content), rng.integers(1, len(content))])
            corrupt_content = np.frombuffer(content, np.uint8)[:length].copy()
            corrupt_content[rng.integers(length, size=2)] = rng.integers(256, size=2)
            result = read_image(corrupt_content.tobytes())
            if isinstance(result, Unreadable):
                assert result.reason
            else:
                assert result.mode == "RGB"


def test_decoding_variant_is_set_only_for_nonstandard_decoding(rotated_exif):
    expected_variants = {  # for a plain path, and for a `RawImagePath`
        encode_with_pillow(RGB, "JPEG"): ("", ""),
        encode_with_pillow(RGB, "TIFF"): ("", ""),
        b"no image": ("", ""),
        encode_with_pillow(RGB, "PNG", exif=rotated_exif): ("", "-stored"),
        encode_with_pillow(np.dstack([RGB, GRAY]), "PNG"): ("", "-stored"),
        encode_tiff(DEPTH_CONVERTERS["unit float"](GRAY)): ("-scaled", "-scaled"),
        imagecodecs.png_encode(DEPTH_CONVERTERS["12 in 16"](RGB)): ("-scaled", "-scaled"),
        encode_with_pillow(DEPTH_CONVERTERS["unit float"](GRAY), "PPM"): ("-scaled", "-scaled"),
    }
    for content, expected in expected_variants.items():
        Path("image").write_bytes(content)
        assert (get_decoding_variant("image"), get_decoding_variant(RawImagePath("image"))) == expected


def test_raw_image_path_ignores_orientation_and_alpha(rotated_exif):
    Image.fromarray(np.dstack([RGB, GRAY])).save("rotated.png", exif=rotated_exif)
    assert_decodes_to(RawImagePath("rotated.png"), RGB, tolerance=0)
    assert read_image("rotated.png").size == (24, 32)
