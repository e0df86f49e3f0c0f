"""A model that nerp does not implement, given as a file of its features of one dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from nerp.backbones.spec import Backbone
from nerp.config.options import RunOptions
from nerp.data.classes.names import NameIndex, disambiguate_names
from nerp.data.dataset import Dataset, HashedImages, Split
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError, format_suggestion, format_truncated_list
from nerp.features import Features
from nerp.models.tuned_model import ClassFeatures, TunedModel
from nerp.models.tuners.recipe import Recipe
from nerp.store.file_digests import hash_files
from nerp.store.workspace import Workspace
from nerp.utils.arrays import Floats, normalize_rows
from nerp.utils.hashing import fingerprint
from nerp.utils.validation import validate_float_array

REQUIRED_ARRAYS = ("paths", "image_features", "classes", "class_features", "neutral")
ZERO_SHOT_ARRAYS = ("zero_shot_class_features", "zero_shot_neutral")
OPTIONAL_ARRAYS = (*ZERO_SHOT_ARRAYS, "zero_shot_image_features", "mean_image", "logit_scale", "trained_on", "name")
UNSUPPORTED_OPTIONS = ("template", "epochs", "set", "neutral_prompt", "mean_image")  # they need the model's weights

type Arrays = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class PrecomputedModel(TunedModel):
    """Its backbone is used only for the embedding graph. The image features stay in the file until they are needed."""

    digest: str
    array_names: frozenset[str]
    classes: ClassFeatures
    row_by_path: Mapping[str, int]  # for each of the dataset's images that the file contains
    trained_on: Split | None

    @property
    def is_tuned(self) -> bool:
        return True

    @property
    def has_residual(self) -> bool:
        return "zero_shot_class_features" in self.array_names

    @property
    def needs_training(self) -> bool:
        return False

    @property
    def changes_image_tower(self) -> bool:
        return "zero_shot_image_features" in self.array_names

    def filter_available[S: Split](self, images: S) -> S:
        return images.take(np.array([path in self.row_by_path for path in images.paths], dtype=bool))

    def read_features(self, images: HashedImages) -> Features:
        """Read the features of `images` from the file. An image that it does not contain is skipped."""
        available = self.filter_available(images)
        rows = np.array([self.row_by_path[path] for path in available.paths], dtype=np.int64)
        with np.load(str(self.file)) as file:
            tuned = _normalize_features(file["image_features"][rows])
            frozen = _normalize_features(file["zero_shot_image_features"][rows]) if self.changes_image_tower else tuned
        features = Features.from_arrays(tuned, frozen, None, available.digests.tolist(), self.digest)
        skipped = {path: f"not in {self.file}" for path in images.paths if path not in self.row_by_path}
        return replace(features, skipped=skipped)


def load_precomputed_model(
    workspace: Workspace, options: RunOptions, backbone: Backbone, dataset: Dataset, seed: int
) -> PrecomputedModel:
    """Read and validate the file that `options.arrays` names for `dataset` and `seed`."""
    path = Path(str(options.arrays).replace("{dataset}", dataset.name).replace("{seed}", str(seed))).expanduser()
    for name in UNSUPPORTED_OPTIONS:
        if getattr(options, name):
            raise NerpError(f"{name} cannot be used with --arrays, since the features in {path} are already computed.")
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except (ValueError, TypeError, EOFError, BadZipFile):
        raise NerpError(f"{path} must be a file from `numpy.savez`, of numbers and strings but no objects.") from None
    try:
        _validate_array_names(arrays)
        classes = _read_class_features(arrays, dataset)
        row_by_path = _match_image_rows(arrays, dataset)
        trained_on = _read_trained_on(arrays, row_by_path, dataset)
    except (ValueError, TypeError) as error:
        raise NerpError(f"In {path}, {error}.") from None
    if "residual" in options.prior_types and "zero_shot_class_features" not in arrays:
        raise NerpError(f"The residual prior requires {' and '.join(ZERO_SHOT_ARRAYS)} in {path}.")

    return PrecomputedModel(
        method=str(arrays.get("name", "arrays")),
        recipe=Recipe.from_published("zeroshot", None, {}),
        backbone=backbone,
        frozen_backbone=backbone,
        file=str(path.resolve()),
        digest=fingerprint(hash_files(workspace, [str(path.resolve())])),
        array_names=frozenset(arrays),
        classes=classes,
        row_by_path=row_by_path,
        trained_on=trained_on,
    )


def _validate_array_names(arrays: Arrays) -> None:
    valid_names = REQUIRED_ARRAYS + OPTIONAL_ARRAYS
    for name in arrays:
        if name not in valid_names:
            raise ValueError(f"the array {name!r} is unknown{format_suggestion(name, valid_names)}")
    has_zero_shot = any(name.startswith("zero_shot") for name in arrays)
    for name in REQUIRED_ARRAYS + (ZERO_SHOT_ARRAYS if has_zero_shot else ()):
        if name not in arrays:
            raise ValueError(f"the array {name!r} is missing")
    for name, dimensions in (("paths", 1), ("classes", 1), ("name", 0)):
        if name in arrays and (arrays[name].dtype.kind, arrays[name].ndim) != ("U", dimensions):
            raise ValueError(f"{name} must be {'a list of strings' if dimensions else 'one string'}")


def _read_class_features(arrays: Arrays, dataset: Dataset) -> ClassFeatures:
    """Return the class features in the class order of `dataset`, and validate the shapes of the image features."""
    class_rows = _match_class_rows(arrays, dataset)
    class_count = len(arrays["classes"])
    width = validate_float_array(arrays["class_features"], "class_features", None, None).shape[1]

    def validate_features(name: str, *leading_shape: int) -> Floats:
        vectors = validate_float_array(arrays[name], name, *leading_shape, width)
        if not vectors.any(axis=-1).all():
            raise ValueError(f"{name} must not contain an all-zero feature")
        return vectors

    for name in {"image_features", "zero_shot_image_features"} & arrays.keys():
        validate_features(name, len(arrays["paths"]))
    prefix = "zero_shot_" if "zero_shot_class_features" in arrays else ""
    t = _normalize_features(validate_features("class_features", class_count)[class_rows])
    t0 = _normalize_features(validate_features(f"{prefix}class_features", class_count)[class_rows])
    u = _normalize_features(validate_features("neutral"))
    u0 = _normalize_features(validate_features(f"{prefix}neutral"))
    v = _normalize_features(validate_features("mean_image")) if "mean_image" in arrays else None
    scale = float(validate_float_array(arrays.get("logit_scale", 100.0), "logit_scale"))
    if scale <= 0:
        raise ValueError(f"logit_scale must be positive, got {scale:g}")
    return ClassFeatures(t=t, t0=t0, u=u, u0=u0, v=v, zero_shot=t0, scale=scale)


def _match_class_rows(arrays: Arrays, dataset: Dataset) -> list[int]:
    """Return the row in `arrays` of each class of `dataset`, matched by name or else by id."""
    index = NameIndex(disambiguate_names(arrays["classes"].tolist()))
    matches = [
        index.find_indices(name) or index.find_indices(class_id)
        for name, class_id in zip(dataset.unique_class_names, dataset.ids, strict=True)
    ]
    unmatched = [name for name, rows in zip(dataset.classes, matches, strict=True) if len(rows) != 1]
    if unmatched:
        raise ValueError(f"classes does not contain {format_truncated_list(unmatched)} of {dataset.name}")
    return [rows[0] for rows in matches]


def _match_image_rows(arrays: Arrays, dataset: Dataset) -> dict[str, int]:
    """Match images by the shortest path suffix that is unique in `dataset`, so that the data may have moved."""
    parts_by_path = {
        path: tuple(get_display_path(path).split("/"))
        for split in (dataset.train, dataset.val, dataset.test)
        for path in split.paths
    }
    for depth in range(1, max(map(len, parts_by_path.values())) + 1):
        suffix_by_path = {path: parts[-depth:] for path, parts in parts_by_path.items()}
        if len(set(suffix_by_path.values())) == len(suffix_by_path):
            break
    row_by_suffix = {
        tuple(path.replace("\\", "/").split("/")[-depth:]): row for row, path in enumerate(arrays["paths"].tolist())
    }
    row_by_path = {path: row_by_suffix[suffix] for path, suffix in suffix_by_path.items() if suffix in row_by_suffix}
    if not any(path in row_by_path for path in dataset.test.paths):
        example = "/".join(suffix_by_path[dataset.test.paths[0]])
        raise ValueError(f"paths contains no test image of {dataset.name}; one should end in {example}")
    return row_by_path


def _read_trained_on(arrays: Arrays, row_by_path: Mapping[str, int], dataset: Dataset) -> Split | None:
    mask = arrays.get("trained_on")
    if mask is None:
        return None
    if mask.dtype != bool or mask.shape != arrays["paths"].shape:
        raise ValueError("trained_on must be a boolean array with the length of paths")

    def select_marked(split: Split) -> Split:
        is_marked = [path in row_by_path and mask[row_by_path[path]] for path in split.paths]
        return split.take(np.array(is_marked, dtype=bool))

    shots = select_marked(dataset.train.concatenate(dataset.val))
    leaked = [*select_marked(dataset.test).paths, *shots.paths[shots.labels >= dataset.base_count]]
    if leaked:
        raise ValueError(f"trained_on marks {get_display_path(leaked[0])}, which is a test image or of a novel class")
    return shots


def _normalize_features(vectors: Any) -> Floats:
    return normalize_rows(vectors.astype(np.float32))
