"""The inputs that a classifier accepts: files, images in memory, and the features that `nerp encode` wrote."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from nerp.backbones.spec import Backbone
from nerp.data.readers.parquet_images import get_display_path
from nerp.data.unlabelled import iter_images
from nerp.errors import NerpError
from nerp.images.decode import ImageSource
from nerp.store.embeddings import read_backbone_metadata, read_embeddings
from nerp.utils.arrays import Floats, as_array, is_tensor

logger = logging.getLogger(__name__)

ImageLike = str | os.PathLike[str] | Image.Image | bytes | bytearray | memoryview | IO[bytes] | np.ndarray
CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class EncodedImage:
    """A row of a feature file, which `nerp encode` writes."""

    path: str
    vector: Floats


ImageInput = ImageSource | EncodedImage


def get_input_path(image: ImageInput) -> str | None:
    """Return the path of `image` as it is shown to users, or None for an image in memory."""
    if isinstance(image, EncodedImage):
        return image.path
    return get_display_path(image) if isinstance(image, str) else None


def iter_path_inputs(
    paths: Iterable[Path], cache_directory: Path, backbone: Backbone | None
) -> Iterator[str | EncodedImage]:
    """Iterate over the images in `paths`. A feature file of `backbone` yields its rows instead of its images."""
    iterators: list[Iterator[str | EncodedImage]] = []
    for has_features, group in groupby(paths, lambda path: _has_features_of(path, backbone)):
        group_paths = list(group)
        if has_features:
            iterators.append(_read_encoded_images(group_paths))
        else:
            iterators.append(iter_images(group_paths, cache_directory))
    return chain.from_iterable(iterators)


def substitute_encoded_images(
    images: Iterable[str | EncodedImage], feature_file: Path | None, backbone: Backbone | None
) -> list[str | EncodedImage]:
    """Replace each of `images` by its row in `feature_file`, if that has one and was computed with `backbone`."""
    if feature_file is None:
        return list(images)
    if not read_backbone_metadata(feature_file):
        raise NerpError(
            f"{feature_file} does not say which backbone its features are from; write it again with `nerp encode`."
        )
    if not _has_features_of(feature_file, backbone):
        return list(images)
    row_by_path = {os.path.realpath(row.path): row for row in _read_encoded_images([feature_file])}
    return [row_by_path.get(os.path.realpath(str(get_input_path(image))), image) for image in images]


def iter_image_inputs(images: Any, cache_directory: Path, backbone: Backbone | None) -> Iterator[ImageInput]:
    """Yield the single images in `images`, which is an `ImageLike` or a nested iterable of them."""
    if isinstance(images, str | os.PathLike):
        path = Path(images)
        if path.exists():
            yield from iter_path_inputs([path], cache_directory, backbone)
        else:
            yield str(path)  # it is reported as unreadable, which does not end a stream
    elif isinstance(images, Image.Image):
        yield images.copy()
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif hasattr(images, "read"):
        if not isinstance(images.read(0), bytes):
            raise ValueError("an image file must be opened in binary mode, with 'rb'")
        yield images.read()
    elif is_tensor(images) or (isinstance(images, np.ndarray) and images.dtype.kind in "biuf"):
        array = as_array(images)
        yield from map(_convert_array_to_image, array if array.ndim == 4 else [array])
    elif isinstance(images, Iterable):
        for element in images:
            yield from iter_image_inputs(element, cache_directory, backbone)
    else:
        raise ValueError(f"images must be paths, Pillow images, bytes, files or arrays, got {type(images).__name__}")


def _convert_array_to_image(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in CHANNEL_COUNTS and array.shape[0] in CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS)
    if not array.size or not has_image_shape:
        raise ValueError(f"an image must have the shape [H, W], [H, W, 3] or [3, H, W], got {list(array.shape)}")
    maximum = 255 if array.dtype.kind in "iu" else 1
    if not 0 <= array.min() <= array.max() <= maximum:  # this rejects normalized pixels
        raise ValueError(f"pixels of type {array.dtype} must be in [0, {maximum}], got [{array.min()}, {array.max()}]")
    pixels = np.round(array * (255 / maximum)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _has_features_of(path: Path, backbone: Backbone | None) -> bool:
    """Return whether `path` is a feature file of `backbone`, and warn if it is one of another backbone."""
    metadata = read_backbone_metadata(path)
    if metadata is None:
        return False
    key, label = metadata
    if backbone is not None and key == backbone.key:
        return True
    expected = backbone.label if backbone else "its own tuned image tower"
    logger.warning("%s has features of %s, but the model needs %s, so it reads the images.", path, label, expected)
    return False


def _read_encoded_images(feature_files: Iterable[Path]) -> Iterator[EncodedImage]:
    return (EncodedImage(path, vector) for file in feature_files for path, vector in read_embeddings(file))
