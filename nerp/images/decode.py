"""Decode an image file to the 8-bit pixels that a model takes as input."""

import errno
import math
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nerp.errors import PER_FILE_ERRORS
from nerp.images import bit_depth, memory_budget
from nerp.images.formats import JPEG_SIGNATURE, PNG_SIGNATURE, RawImagePath, open_image, peek_header
from nerp.images.pillow_settings import MAX_PIXELS, override_pillow_settings
from nerp.utils.arrays import Pixels
from nerp.utils.hashing import fingerprint
from nerp.utils.unreadable import Unreadable

ImageSource = str | bytes | Image.Image  # a file's path, a file's content, or a decoded image
Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]

READER_VERSION = 2  # increment it when more image formats can be read, or `get_decoding_variant` changes
READER_ID = f"{READER_VERSION}-{PIL.__version__}"  # an unreadable image is retried when this changes
ASPECT_RANGE = (3 / 4, 4 / 3)
MAX_CROP_ATTEMPTS = 10
TOO_LARGE = Unreadable(f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels")
BYTES_PER_PIXEL = {"AVIF": 16, "HEIF": 16, "JPEG2000": 26, "WEBP": 16}  # these decoders make internal copies
BYTES_PER_LINE = 64  # the resampling weights, which are larger than the pixels of a very thin image
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocess:
    """A backbone's test transform, with open_clip's names and defaults. Cache keys hash the field names."""

    size: Size
    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)
    interpolation: str = "bicubic"
    resize_mode: str = "shortest"


@dataclass(frozen=True)
class Augmentation:
    """A random resized crop and flip, which is deterministic given `name`."""

    name: str
    min_area: float

    @property
    def seed(self) -> int:
        """The random seed. Cached crop features depend on it, so the hashed names must not change."""
        return int(fingerprint({"name": self.name, "least_area": self.min_area}), 16)


View = tuple[ImageSource, Augmentation | None]  # None selects the test transform


def decode_image(
    source: ImageSource, preprocess: Preprocess, augmentation: Augmentation | None = None
) -> Pixels | Unreadable:
    """Read `source` and return its pixels [H, W, 3] after `augmentation`, or after the test transform."""
    return read_and_apply(source, lambda image: transform_image(image, preprocess, augmentation))


def transform_image(image: Image.Image, preprocess: Preprocess, augmentation: Augmentation | None) -> Pixels:
    if augmentation:
        return np.asarray(_apply_augmentation(image, preprocess.size, augmentation))
    return np.asarray(_apply_test_transform(image, preprocess))


def read_image(source: ImageSource) -> Image.Image | Unreadable:
    """Read `source` at full size, as an image viewer displays it."""
    return read_and_apply(source, lambda image: image)


def read_and_apply[T](source: ImageSource, transform: Callable[[Image.Image], T]) -> T | Unreadable:
    """Read `source` and apply `transform`. The image counts towards the memory budget until that returns."""
    with override_pillow_settings(), ExitStack() as reservations:
        image = _read_source(source, reservations)
        try:
            return image if isinstance(image, Unreadable) else transform(image)
        finally:
            del image  # before another thread can reserve its memory


def get_decoding_variant(path: str) -> str:
    """Return the suffix of the cache key of `path`, which is empty for an image that needs no special decoding."""
    # A file that fails to decode has no features, so its variant is irrelevant.
    with override_pillow_settings(), Path(path).open("rb") as file, suppress(Exception):
        if bit_depth.open_high_depth_image(file):
            return "-scaled"
        is_jpeg_or_png = peek_header(file).startswith((JPEG_SIGNATURE, PNG_SIGNATURE))
        if not is_jpeg_or_png and _is_high_depth(open_image(file)):
            return "-scaled"
        if isinstance(path, RawImagePath):
            image = open_image(file)
            if image.has_transparency_data or _get_exif_transpose(image) is not None:
                return "-stored"
    return ""


def _read_source(source: ImageSource, reservations: ExitStack) -> Image.Image | Unreadable:
    try:
        if isinstance(source, Image.Image):
            reservations.enter_context(memory_budget.reserve_memory(_estimate_peak_bytes(source)))
            return _load_for_display(lambda: source)
        if isinstance(source, bytes):
            with BytesIO(source) as content:
                return _read_file(content, reservations, is_raw=False)
        if not stat.S_ISREG(Path(source).stat().st_mode):  # opening a pipe would block
            return Unreadable("not a regular file", is_transient=True)
        with Path(source).open("rb") as file:
            return _read_file(file, reservations, is_raw=isinstance(source, RawImagePath))
    except UnidentifiedImageError:
        return Unreadable("not an image in a format that Pillow reads")
    except Image.DecompressionBombError:
        return TOO_LARGE
    except Exception as error:  # decoders raise many exception types on corrupt content
        code = getattr(error, "errno", None)
        if code in PER_FILE_ERRORS:
            return Unreadable(os.strerror(code), is_transient=True)
        if isinstance(error, MemoryError | ImportError) or code not in (None, errno.EINVAL):  # EINVAL is a bad seek
            raise  # a system failure, which the image did not cause
        return Unreadable(str(error) or type(error).__name__)


def _read_file(file: IO[bytes], reservations: ExitStack, *, is_raw: bool) -> Image.Image | Unreadable:
    header = bit_depth.open_high_depth_image(file) or open_image(file)
    if math.prod(header.size) > MAX_PIXELS:
        return TOO_LARGE
    peak_bytes = _estimate_peak_bytes(header)
    if peak_bytes > memory_budget.LIMIT_BYTES:
        return Unreadable(f"too large to decode within {memory_budget.LIMIT_BYTES >> 30} GB of memory")
    if isinstance(header, Image.Image) and header.format == "EPS":  # Pillow would execute it with Ghostscript
        return Unreadable("a PostScript program, not an image")
    reservations.enter_context(memory_budget.reserve_memory(peak_bytes))
    if isinstance(header, bit_depth.HighDepthImage):
        return _load_for_display(header.load)
    if is_raw and not _is_high_depth(header):
        return header.convert("RGB")
    only_reference = [header]  # so that its pixels are freed as soon as they have been converted
    del header
    return _load_for_display(only_reference.pop)


def _is_high_depth(image: Image.Image) -> bool:
    return image.mode.startswith(bit_depth.HIGH_DEPTH_MODES)


def _estimate_peak_bytes(header: Image.Image | bit_depth.HighDepthImage) -> int:
    """Estimate the peak memory of decoding and resizing the image of `header`."""
    if isinstance(header, bit_depth.HighDepthImage):
        bytes_per_pixel = 2 * header.bytes_per_pixel + 6
    else:
        bytes_per_pixel = BYTES_PER_PIXEL.get(header.format or "", 14 if _is_high_depth(header) else 10)
    return bytes_per_pixel * math.prod(header.size) + BYTES_PER_LINE * max(header.size)


def _load_for_display(load: Callable[[], Image.Image]) -> Image.Image:
    """Call `load`, and return its image in 8-bit RGB, with its EXIF orientation applied and on a white background."""
    image = load()
    image.load()
    transpose = _get_exif_transpose(image)
    if _is_high_depth(image):
        image = bit_depth.to_8_bit(np.atleast_3d(np.asarray(image)))
    if image.has_transparency_data:
        image = _composite_on_white(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if transpose is None else image.transpose(transpose)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    # Pillow's `exif_transpose` also rewrites the other tags, and fails if any of them is corrupt.
    with suppress(Exception):
        return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _composite_on_white(image: Image.Image) -> Image.Image:
    opaque = Image.new("RGB", image.size)
    for rows in bit_depth.split_into_strips(*image.size):
        strip = image.crop((0, rows.start, image.width, rows.stop)).convert("RGBA")
        opaque.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, rows.start))
    return opaque


def _apply_test_transform(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    resample = Image.Resampling[preprocess.interpolation.upper()]
    if preprocess.resize_mode == "longest":
        return ImageOps.pad(image, preprocess.size, resample)
    box = _compute_center_box(image.size, preprocess.size) if preprocess.resize_mode == "shortest" else None
    return image.resize(preprocess.size, resample, box)


def compute_resize_and_crop(source: Size, target: Size) -> tuple[Size, Size]:
    """Return the size to which torchvision resizes `source`, and the top left corner of its `target` centre crop."""
    scale = max(target[0] / source[0], target[1] / source[1])
    width = max(target[0], int(source[0] * scale + 1e-6))
    height = max(target[1], int(source[1] * scale + 1e-6))
    left = round((width - target[0]) / 2)
    top = round((height - target[1]) / 2)
    return (width, height), (left, top)


def _compute_center_box(source: Size, target: Size) -> Box:
    """Return the region of `source` that the centre crop keeps, so that only that region is resampled."""
    (width, height), (left, top) = compute_resize_and_crop(source, target)
    right = left + target[0]
    bottom = top + target[1]
    return left * source[0] / width, top * source[1] / height, right * source[0] / width, bottom * source[1] / height


def _apply_augmentation(image: Image.Image, size: Size, augmentation: Augmentation) -> Image.Image:
    random = np.random.default_rng(augmentation.seed)
    for _ in range(MAX_CROP_ATTEMPTS):
        area = image.width * image.height * random.uniform(augmentation.min_area, 1)
        aspect = math.exp(random.uniform(*np.log(ASPECT_RANGE)))
        width = round(math.sqrt(area * aspect))
        height = round(math.sqrt(area / aspect))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = random.integers([image.width - width + 1, image.height - height + 1]).tolist()
            break
    else:  # an extreme aspect ratio: fall back to a centre crop
        width = min(image.width, round(image.height * ASPECT_RANGE[1]))
        height = min(image.height, round(image.width / ASPECT_RANGE[0]))
        left = (image.width - width) // 2
        top = (image.height - height) // 2
    crop = image.crop((left, top, left + width, top + height)).resize(size, Image.Resampling.BICUBIC)
    return ImageOps.mirror(crop) if random.random() < 0.5 else crop
