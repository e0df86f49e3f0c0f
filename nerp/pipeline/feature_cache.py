"""From image files to features, through the workspace's Parquet cache, which identifies an image by its content.

Every command reaches its vectors through `extract_vectors`. The other functions only select its encoder and keys.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerp.backbones.spec import Backbone
from nerp.data.dataset import Dataset, HashedImages, Split
from nerp.data.protocols import check_any_image_readable
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError
from nerp.features import Features
from nerp.images.decode import READER_VERSION, Augmentation, ImageSource, get_decoding_variant
from nerp.images.formats import RawImagePath
from nerp.models.precomputed import PrecomputedModel
from nerp.models.tuned_model import TunedModel
from nerp.pipeline.context import RunContext
from nerp.pipeline.encoders import CropEncoder, Encoder, FeatureEncoders, ImageEncoder
from nerp.store.embeddings import write_embeddings
from nerp.store.file_digests import get_open_error, hash_files
from nerp.store.vectors import VectorStore
from nerp.store.workspace import Workspace
from nerp.utils.arrays import Floats, Strings
from nerp.utils.files import remove_stale_temporaries
from nerp.utils.hashing import hash_file
from nerp.utils.unreadable import Row, Unreadable, UnreadableByIndex, stack_rows

PARQUET_CHUNK_ROWS = 32_768
MAX_READ_ATTEMPTS = 3  # one finds missing rows, one finds corrupt shards, and one reads their replacements


class FileUnavailableError(NerpError):
    """A file that was hashed can no longer be opened."""


def extract_vectors[T](
    context: RunContext, encoder: Encoder[T], items: Sequence[T], keys: Sequence[str] | None
) -> tuple[Floats, UnreadableByIndex]:
    """Look up `keys` in the cache, encode the `items` that are missing, and store them. None bypasses the cache.

    Return the vectors of the readable items in order, and the unreadable items by index.
    """
    if keys is None:
        return stack_rows(_run_encoder(context, encoder, items))

    store = context.get_store(encoder.make_key(context.precision))
    for _ in range(MAX_READ_ATTEMPTS):
        cached = store.read(keys)
        if cached is not None:
            return cached
        _encode_and_store_missing(context, store, encoder, items, keys)
    raise NerpError(f"Cannot read back the features that were just written to {store.directory}; check the disk.")


def extract_features(
    context: RunContext, encoders: FeatureEncoders, images: Sequence[ImageSource], digests: Sequence[str] | None
) -> tuple[Features, UnreadableByIndex]:
    """Return the unlabelled features of the readable `images`, and the others by index. `digests` are cache keys."""
    tuned, unreadable = extract_vectors(context, encoders.tuned, images, digests)
    if unreadable:
        images = [image for index, image in enumerate(images) if index not in unreadable]
        if digests is not None:
            digests = [digest for index, digest in enumerate(digests) if index not in unreadable]

    frozen = tuned
    if encoders.runs_frozen_tower:
        frozen, newly_unreadable = extract_vectors(context, encoders.frozen, images, digests)
        if newly_unreadable:
            raise NerpError("An image changed while it was being encoded; try again.")
    return build_features(context, encoders, tuned, frozen, digests), unreadable


def build_features(
    context: RunContext, encoders: FeatureEncoders, tuned: Floats, frozen: Floats, digests: Sequence[str] | None
) -> Features:
    """Combine the image vectors `tuned` and `frozen` with CoCoOp's logits, if `encoders` computes those."""
    logits = None
    if encoders.logits:
        logits, _ = extract_vectors(context, encoders.logits, list(tuned), digests)
    return Features.from_arrays(tuned, frozen, logits, digests, encoders.compute_digest(context.precision))


def extract_file_features(
    context: RunContext, encoders: FeatureEncoders, images: HashedImages
) -> tuple[Features, UnreadableByIndex]:
    """Call `extract_features` on hashed files. If one has become unavailable since, hash `images` again and retry."""
    errors = _find_open_errors(images)
    opened_indices = np.delete(np.arange(len(images)), list(errors))
    opened = images.take(opened_indices)
    try:
        features, decoding_errors = extract_features(context, encoders, opened.paths.tolist(), opened.digests.tolist())
    except FileUnavailableError:
        rehashed = hash_images(context, images)
        if (rehashed.digests == images.digests).all():
            raise
        return extract_file_features(context, encoders, rehashed)
    errors |= {int(opened_indices[index]): error for index, error in decoding_errors.items()}
    return features, errors


def extract_dataset_features(
    context: RunContext, model: TunedModel, dataset: Dataset, images: HashedImages
) -> Features:
    """Return the unlabelled features of `images` under `model`. The unreadable images are listed in `skipped`."""
    if isinstance(model, PrecomputedModel):
        features = model.read_features(_exclude_unopened(images))
        errors = _find_open_errors(images)
    else:
        templates = model.recipe.resolve_templates(dataset.standard_name)
        encoders = FeatureEncoders.from_model(model, dataset.texts, templates)
        features, errors = extract_file_features(context, encoders, images)
    return replace(features, skipped={**_map_paths_to_reasons(images, errors), **features.skipped})


def extract_backbone_features(
    context: RunContext, backbone: Backbone, images: HashedImages
) -> tuple[Floats, dict[str, str]]:
    """Return the features [N, D] of the readable `images` under `backbone`, and the reason for each other path."""
    features, errors = extract_file_features(context, FeatureEncoders.from_backbone(backbone), images)
    return features.tuned, _map_paths_to_reasons(images, errors)


def extract_crop_features(
    context: RunContext, backbone: Backbone, images: HashedImages, crop_count: int, min_area: float
) -> Floats:
    """Return the features [crop_count, N, D] of random crops of `images`.

    A crop depends only on the image and the crop's index, so seeds and tuners share the features.
    """
    # An image's crops are adjacent, so that a batch decodes it once.
    keys = [f"{digest}/{min_area}/{crop_index}" for digest in images.digests for crop_index in range(crop_count)]
    paths = images.paths.repeat(crop_count).tolist()
    views = [(path, Augmentation(key, min_area)) for path, key in zip(paths, keys, strict=True)]
    vectors, _ = extract_vectors(context, CropEncoder(backbone), views, keys)
    return vectors.reshape(len(images), crop_count, -1).swapaxes(0, 1)


def hash_images(context: RunContext, split: Split) -> HashedImages:
    """Add digests to `split`. A file that cannot be opened remains, and is reported when features are extracted."""
    return HashedImages(split.paths, split.labels, compute_image_digests(context.workspace, split.paths))


def compute_image_digests(workspace: Workspace, paths: Strings) -> Strings:
    """Return the cache key of each of `paths`: its content hash, and its decoding variant."""
    digests = np.empty(len(paths), object)
    is_raw = np.array([isinstance(path, RawImagePath) for path in paths], bool)
    for namespace, rows in {"as shown": ~is_raw, "as stored": is_raw}.items():  # both names are in cache keys
        digests[rows] = hash_files(workspace, paths[rows].tolist(), _hash_image_file, namespace, READER_VERSION)
    return digests


def find_uncached_images(context: RunContext, backbone: Backbone, images: HashedImages) -> HashedImages:
    """Return the `images` that `fill_cache` would encode, without duplicates."""
    opened = _exclude_unopened(images)
    row_by_digest = {digest: row for row, digest in enumerate(opened.digests)}
    store = context.get_store(ImageEncoder(backbone).make_key(context.precision))
    rows = [row_by_digest[digest] for digest in store.find_missing(list(row_by_digest))]
    return opened.take(np.array(rows, dtype=np.int64))


def fill_cache(context: RunContext, backbone: Backbone, images: HashedImages) -> None:
    """Encode and store the missing features of `images`, without keeping any in memory."""
    opened = _exclude_unopened(images)
    digests = opened.digests.tolist()
    encoder = ImageEncoder(backbone)
    store = context.get_store(encoder.make_key(context.precision))
    # After an unavailable file, the remaining images are encoded when their features are extracted.
    with suppress(FileUnavailableError):
        _encode_and_store_missing(context, store, encoder, opened.paths.tolist(), digests)


def write_features_to_parquet(
    context: RunContext, backbone: Backbone, files: Split, output_path: Path
) -> dict[str, str]:
    """Write the features of `files` to `output_path` in chunks, and return the reason for each skipped path."""
    images = hash_images(context, files)
    fill_cache(context, backbone, images)
    skipped: dict[str, str] = {}

    def iter_chunks() -> Iterator[tuple[list[str], Floats]]:
        for start in range(0, len(images), PARQUET_CHUNK_ROWS):
            chunk = images.take(slice(start, start + PARQUET_CHUNK_ROWS))
            vectors, chunk_skipped = extract_backbone_features(context, backbone, chunk)
            skipped.update(chunk_skipped)
            if len(vectors):
                yield list(map(get_display_path, chunk.exclude_paths(chunk_skipped).paths)), vectors
        check_any_image_readable(images, skipped)

    remove_stale_temporaries([output_path.parent])
    write_embeddings(output_path, iter_chunks(), backbone.key, backbone.label)
    return skipped


def _map_paths_to_reasons(images: Split, errors: UnreadableByIndex) -> dict[str, str]:
    """Convert the `errors` of `images` to the form in which results record skipped images."""
    return {images.paths[index]: error.reason for index, error in errors.items()}


def _run_encoder[T](context: RunContext, encoder: Encoder[T], items: Sequence[T]) -> Generator[Row, None, None]:
    """Yield a row for each of `items`. The device stays locked until the generator is exhausted or closed."""
    if not items:
        return
    with context.acquire_model(encoder.backbone) as clip:
        rows = encoder.encode(clip, items)
        yield from context.track_progress(rows, encoder.progress_label, len(items), encoder.work_kind)


def _encode_and_store_missing[T](
    context: RunContext, store: VectorStore, encoder: Encoder[T], items: Sequence[T], keys: Sequence[str]
) -> None:
    """Encode the `items` whose `keys` are not in `store`, and write them to it."""
    with store.lock_missing(keys) as missing_keys:
        rows = _encode_missing(context, encoder, items, keys, missing_keys)
        with closing(rows):  # releases the device even if the write fails
            store.write(rows)


def _encode_missing[T](
    context: RunContext, encoder: Encoder[T], items: Sequence[T], keys: Sequence[str], missing_keys: Sequence[str]
) -> Generator[tuple[str, Row], None, None]:
    """Yield each of `missing_keys` with the row to store. `keys` identifies `items`."""
    item_by_key = dict(zip(keys, items, strict=True))
    missing_items = [item_by_key[key] for key in missing_keys]
    with closing(_run_encoder(context, encoder, missing_items)) as rows:
        for key, item, row in zip(missing_keys, missing_items, rows, strict=True):
            if isinstance(row, Unreadable) and row.is_transient:  # it must not be cached under the content's digest
                path = item[0] if isinstance(item, tuple) else item
                raise FileUnavailableError(f"{path} can no longer be read: {row.reason}.")
            yield key, row


def _hash_image_file(path: str) -> str:
    return hash_file(path) + get_decoding_variant(path)


def _find_open_errors(images: HashedImages) -> UnreadableByIndex:
    errors = map(get_open_error, images.digests)
    return {index: error for index, error in enumerate(errors) if error is not None}


def _exclude_unopened(images: HashedImages) -> HashedImages:
    return images.take(np.array([get_open_error(digest) is None for digest in images.digests], dtype=bool))
