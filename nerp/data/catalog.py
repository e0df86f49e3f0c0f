"""Locate a dataset by its standard name or its path, index it and validate it."""

import logging
import os
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import numpy as np

from nerp.data.class_assignment import build_evaluation_dataset, build_fit_dataset
from nerp.data.classes.class_list import ClassList, read_class_list
from nerp.data.classes.names import validate_class_names
from nerp.data.dataset import FIT_SPLITS, SPLITS, Dataset, LabelledImages, Split
from nerp.data.file_listing import iter_files, list_subdirectories
from nerp.data.readers.factory import read_labelled_images
from nerp.data.readers.layout_errors import build_layout_error
from nerp.data.readers.manifest import check_images_exist
from nerp.data.readers.parquet_images import get_display_path
from nerp.data.readers.standard import READERS
from nerp.errors import NerpError, format_error, format_suggestion, format_truncated_list
from nerp.images.formats import RawImagePath

logger = logging.getLogger(__name__)

INDEX_FILES_URL = "https://github.com/KaiyangZhou/CoOp/blob/main/DATASETS.md"


@dataclass(frozen=True)
class Layout:
    """One entry of `catalog.toml`, which documents the fields."""

    directory: str
    images: list[str]
    index: str
    download_url: str
    reader: str = "split_file"
    variant: bool = False
    download_hint: str = ""

    def find_image_directory(self, dataset_directory: Path) -> Path:
        candidates = [dataset_directory / name for name in self.images]
        return next((candidate for candidate in candidates if candidate.is_dir()), candidates[0])

    def find_missing_paths(self, dataset_directory: Path) -> list[Path]:
        required_paths = (self.find_image_directory(dataset_directory), dataset_directory / self.index)
        return [path for path in required_paths if not path.exists()]


CATALOG = {
    name: Layout(**entry)
    for name, entry in tomllib.loads(files("nerp.data").joinpath("catalog.toml").read_text()).items()
}


def open_dataset(name: str, data_root: Path, *, classes_file: Path | None = None, cache: Path | None = None) -> Dataset:
    """Index a dataset for evaluation. `name` is a standard dataset in `data_root`, a directory or a manifest."""
    standard_name, source = _locate_dataset(name, data_root)
    if not standard_name:
        class_list = read_class_list(classes_file) if classes_file else None
        images = _read_source(None, source, cache, known_classes=_get_class_names(class_list))
        _check_has_labelled_images([(source, images)], SPLITS, class_list)
        dataset = build_evaluation_dataset(source, images, class_list)
        _check_class_files_exist(dataset.train.concatenate(dataset.val).concatenate(dataset.test), dataset)
    elif classes_file:
        raise NerpError(
            f"{standard_name} uses its published classes; --classes applies only to a custom directory or manifest."
        )
    else:
        images = _read_source(standard_name, source, cache)
        train, val, test = (_to_raw_image_paths(images.splits[split]) for split in SPLITS)
        dataset = Dataset(standard_name, source, True, validate_class_names(images.classes, source), train, val, test)
    test_counts = np.bincount(dataset.test.labels, minlength=len(dataset.classes))
    empty_classes = [dataset.ids[label] for label in np.flatnonzero(test_counts == 0)]
    if empty_classes:
        raise NerpError(f"{dataset.path} has no test images of the class {format_truncated_list(empty_classes)}.")
    check_images_exist(dataset.test.paths.tolist(), source)
    return dataset


def open_fit_dataset(sources: Sequence[Path], classes_file: Path | None, cache: Path) -> Dataset:
    """Index `sources` for fitting. Classes with images are base; the other classes in `classes_file` are novel.

    A later source overrides or removes an image's label. The `test` split is restricted to these classes.
    """
    class_list = read_class_list(classes_file) if classes_file else None
    if not sources:
        if classes_file is None:
            raise NerpError("Give labelled images with --train, a class list with --classes, or both.")
        return build_fit_dataset([(classes_file.absolute(), LabelledImages((), {}))], class_list)
    for source in sources:
        if not source.expanduser().exists():
            raise NerpError(f"{source} does not exist.")
    resolved_sources = [_resolve_source(source.expanduser()) for source in sources]
    known_classes = _get_class_names(class_list)
    inputs = []
    for standard_name, source in resolved_sources:
        images = _read_fit_source(standard_name, source, cache, known_classes)
        inputs.append((source, images))
        known_classes.update(images.classes)
    _check_has_labelled_images(inputs, FIT_SPLITS, class_list)
    dataset = build_fit_dataset(inputs, class_list)
    _check_class_files_exist(dataset.train.concatenate(dataset.val), dataset)
    first_standard_name, _ = resolved_sources[0]
    return replace(dataset, texts=dataset.classes) if first_standard_name and not class_list else dataset


def read_labelled_input(source: Path, cache: Path, known_classes: Collection[str]) -> tuple[Path, LabelledImages]:
    """Return the absolute path of `source` and its labelled images. `known_classes` are always read as classes."""
    standard_name, source = _resolve_source(source)
    return source, _read_source(standard_name, source, cache, known_classes=known_classes)


def check_workspace_outside_data(workspace: Path, data_directory: Path) -> None:
    if workspace.resolve().is_relative_to(data_directory):
        raise NerpError(
            f"The workspace must not be inside the dataset directory {data_directory}; set another with --workspace."
        )


def inspect_data_root(data_root: Path) -> list[tuple[str, str, str]]:
    """Return (name, status, details) for each standard dataset in `data_root`. Details are its size or a hint."""
    entries = []
    for name, layout in CATALOG.items():
        directory = data_root / layout.directory
        missing_paths = layout.find_missing_paths(directory)
        if missing_paths:
            steps = [f"get it from {layout.download_url}", layout.download_hint]
            steps += [f"put it at {path}" for path in missing_paths]
            entries.append((name, "incomplete" if directory.exists() else "missing", "\n".join(filter(None, steps))))
            continue
        try:
            dataset = open_dataset(name, data_root)
        except (NerpError, OSError) as error:
            entries.append((name, "broken", format_error(error)))
        else:
            sizes = f"{len(dataset.train):,} train, {len(dataset.val):,} val, {len(dataset.test):,} test"
            entries.append((name, "ready", f"{len(dataset.classes):,} classes; {sizes}"))
    return entries


def _locate_dataset(name: str, data_root: Path) -> tuple[str | None, Path]:
    """Return the standard name of the dataset `name`, or None, and its directory or manifest."""
    if name in CATALOG:
        if not data_root.is_dir():
            raise NerpError(f"The data root {data_root} is not a directory; set it with --data-root.")
        return name, (data_root / CATALOG[name].directory).resolve()
    source = Path(name).expanduser()
    if not name or not source.exists():
        raise NerpError(f"{name!r} is neither a directory nor a standard dataset{format_suggestion(name, CATALOG)}.")
    return _resolve_source(source)


def _resolve_source(source: Path) -> tuple[str | None, Path]:
    """Return the standard dataset whose layout `source` has, or None, and the absolute path of `source`."""
    if not source.is_dir():
        # A symlink is not resolved, because its target may be in another directory and have no suffix.
        return None, source.parent.resolve() / source.name
    directory = source.resolve()
    for standard_name, layout in CATALOG.items():
        is_candidate = layout.reader == "split_file" or layout.directory == directory.name
        if is_candidate and (directory / layout.index).exists():
            return standard_name, directory
    return None, directory


def _get_class_names(class_list: ClassList | None) -> set[str]:
    return {*class_list.ids, *class_list.names} if class_list else set()


def _read_source(
    standard_name: str | None,
    source: Path,
    cache: Path | None,
    requested_splits: Sequence[str] = SPLITS,
    known_classes: Collection[str] = (),
) -> LabelledImages:
    if cache:
        check_workspace_outside_data(cache, source)
    if not standard_name:
        return read_labelled_images(source, cache, requested_splits, known_classes)
    layout = CATALOG[standard_name]
    missing_paths = layout.find_missing_paths(source)
    if missing_paths:
        raise NerpError(f"{standard_name} needs {missing_paths[0]}; see `nerp datasets` for where to get it.")
    image_directory = layout.find_image_directory(source)
    val_directory = image_directory / "val"
    if layout.reader == "wordnet_splits" and val_directory.is_dir() and not list_subdirectories(val_directory):
        raise NerpError(f"{val_directory} needs a directory for each class: {layout.download_hint}.")
    classes, train, val, test = READERS[layout.reader](image_directory, source / layout.index)
    splits = {name: split for name, split in zip(SPLITS, (train, val, test), strict=True) if name in requested_splits}
    return LabelledImages(classes, splits, has_declared_classes=True)


def _read_fit_source(
    standard_name: str | None, source: Path, cache: Path, known_classes: Collection[str]
) -> LabelledImages:
    """Read `source`. Fitting needs no test split, so an invalid one is excluded with a warning."""
    test_error = ""
    try:
        images = _read_source(standard_name, source, cache, SPLITS, known_classes)
        check_images_exist(images.get_split("test").paths.tolist(), source)
    except (NerpError, OSError) as error:
        images = _read_source(standard_name, source, cache, FIT_SPLITS, known_classes)
        test_error = format_error(error)
    check_images_exist([path for split in FIT_SPLITS for path in images.get_split(split).paths], source)
    if test_error:
        logger.warning("The test split is excluded: %s", test_error)
    return images


def _to_raw_image_paths(split: Split) -> Split:
    return replace(split, paths=np.array(list(map(RawImagePath, split.paths)), dtype=object))


def _check_has_labelled_images(
    inputs: Sequence[tuple[Path, LabelledImages]], splits: Sequence[str], class_list: ClassList | None
) -> None:
    first_source, first_images = inputs[0]
    has_single_class = len(inputs) == 1 and len(first_images.classes) == 1 and not class_list
    if has_single_class and first_source.is_dir() and next(iter_files(first_source), None):
        raise build_layout_error(first_source, first_images.classes[0])
    if any(len(images.get_split(split)) for _, images in inputs for split in splits):
        return
    sources = " or ".join(str(source) for source, _ in inputs)
    if any(images.splits for _, images in inputs):
        raise NerpError(f"{sources} has no labelled images to fit on; those of a test split are never used.")
    if any(images.unlabelled_paths for _, images in inputs):
        raise NerpError(f"None of the images in {sources} has a label; fill in the column label.")
    raise NerpError(f"{sources} lists no images.")


def _check_class_files_exist(images: Split, dataset: Dataset) -> None:
    """Reject a class of `dataset` none of whose `images` exists: it may be a spreadsheet's row of totals."""
    check_images_exist(images.paths.tolist(), dataset.path)
    labels_with_files = set()
    for path, label in zip(images.paths, images.labels.tolist(), strict=True):
        if label not in labels_with_files and os.access(path, os.F_OK):
            labels_with_files.add(label)
    missing_rows = np.flatnonzero(~np.isin(images.labels, list(labels_with_files)))
    if len(missing_rows):
        path = get_display_path(images.paths[missing_rows[0]])
        class_id = dataset.ids[images.labels[missing_rows[0]]]
        raise NerpError(f"No image of the class {class_id!r} in {dataset.path} exists; {path} is one.")
