"""Evaluation protocols: the datasets of a run, the classes to tune on, and the class ranges to score."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nerp.config.options import Protocol, RunOptions
from nerp.config.sources import get_table_name, warn_of_similar_table
from nerp.data.catalog import CATALOG, check_workspace_outside_data, open_dataset
from nerp.data.dataset import Dataset, Split
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError, format_truncated_list
from nerp.utils.arrays import Ints, Mask

logger = logging.getLogger(__name__)

# The larger of these two limits applies.
MAX_SKIPPED_COUNT = 5
MAX_SKIPPED_FRACTION = 0.01


@dataclass(frozen=True)
class Scope:
    """The classes among which a prediction is made: the labels in [`start`, `stop`)."""

    name: str
    start: int
    stop: int
    base_count: int  # the number of leading classes that the model was tuned on

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def is_base_only(self) -> bool:
        return self.base_count == self.stop - self.start

    def contains_labels(self, labels: Ints) -> Mask:
        return (self.start <= labels) & (labels < self.stop)


def get_training_scope(protocol: Protocol, source: Dataset) -> Scope:
    if protocol == "base-to-novel":
        return Scope("base", 0, source.base_count, source.base_count)
    return Scope("all", 0, len(source.classes), len(source.classes))


def count_base_classes(protocol: Protocol, source: Dataset, target: Dataset) -> int:
    """Count the leading classes of `target` that a model tuned on `source` was trained on."""
    return get_training_scope(protocol, source).stop if target.path == source.path else 0


def get_evaluation_scopes(protocol: Protocol, source: Dataset, target: Dataset) -> list[Scope]:
    all_classes = Scope("all", 0, len(target.classes), count_base_classes(protocol, source, target))
    if protocol != "base-to-novel":
        return [all_classes]
    return [get_training_scope(protocol, source), Scope("novel", source.base_count, all_classes.stop, 0), all_classes]


def get_suite_names(protocol: Protocol, source: str) -> list[str]:
    """Return the standard datasets that the papers average for `protocol`; transfer protocols exclude `source`."""
    uses_variants = protocol == "domain-generalization"
    names = [name for name, layout in CATALOG.items() if layout.variant == uses_variants]
    return names if protocol == "base-to-novel" else [name for name in names if name != source]


def parse_dataset_names(datasets: Sequence[str] | str) -> Sequence[str]:
    """Return `datasets` as a sequence. A deployment may pass one string: a path, or comma-separated names."""
    if not isinstance(datasets, str):
        return datasets
    return [datasets] if Path(datasets).exists() else [name.strip() for name in datasets.split(",")]


def expand_dataset_names(datasets: Sequence[str], options: RunOptions) -> list[str]:
    """Replace `all` in `datasets` by the protocol's source and the suite datasets in `options.data_root`."""
    if not datasets:
        raise NerpError("Name at least one dataset, or `all`.")
    names = []
    for name in datasets:
        names += _find_available_datasets(options) if name == "all" else [name]
    return list(dict.fromkeys(names))


def open_run_dataset(name: str, options: RunOptions) -> Dataset:
    """Index the dataset `name`, and validate it against the workspace and the protocol in `options`."""
    table = name if name in CATALOG else get_table_name(Path(name).expanduser(), options.datasets)
    classes_file = options.resolve_for_dataset(table).classes
    dataset = open_dataset(name, options.data_root, classes_file=classes_file, cache=options.workspace / "cache")
    if table in options.datasets and not dataset.is_standard:
        dataset = replace(dataset, name=table)  # later stages look up the table by the dataset's name
    unrelated_tables = CATALOG.keys() - {dataset.name} if dataset.is_standard else set()
    warn_of_similar_table(dataset.name, options.datasets.keys() - unrelated_tables)
    if name in CATALOG:
        check_workspace_outside_data(options.workspace, options.data_root.resolve())
    if options.protocol == "base-to-novel" and not 0 < dataset.base_count < len(dataset.classes):
        raise NerpError(f"{classes_file} must mark some classes of {dataset.name} as base and some as novel.")
    return dataset


def check_base_classes_have_shots(source: Dataset, scope: Scope, shot_labels: Ints) -> None:
    counts = np.bincount(shot_labels, minlength=scope.stop)
    empty_classes = [source.classes[label] for label in np.flatnonzero(counts == 0)]
    if empty_classes:
        raise NerpError(
            f"{source.name} has no usable training images of the base class {format_truncated_list(empty_classes)}."
        )


def check_any_image_readable(images: Split, skipped: Mapping[str, str]) -> None:
    """Raise `NerpError` if all `images` are in `skipped`, which maps a path to its error message."""
    if skipped and all(path in skipped for path in images.paths):
        raise NerpError(f"None of {len(skipped)} images can be read; {_format_first_error(skipped)}.")


def check_unreadable_fraction(dataset: Dataset, split_name: str, images: Split, skipped: Mapping[str, str]) -> None:
    """Raise `NerpError` if so many `images` are in `skipped` that an accuracy would not represent `dataset`."""
    check_any_image_readable(images, skipped)
    if len(skipped) > max(MAX_SKIPPED_COUNT, MAX_SKIPPED_FRACTION * len(images)):
        raise NerpError(
            f"{len(skipped):,} of {len(images):,} {split_name} images of {dataset.name} cannot be read, "
            f"which is more than {MAX_SKIPPED_FRACTION:.0%}; {_format_first_error(skipped)}."
        )


def _format_first_error(skipped: Mapping[str, str]) -> str:
    path, reason = next(iter(skipped.items()))
    return f"{get_display_path(path)} is one: {reason}"


def _find_available_datasets(options: RunOptions) -> list[str]:
    suite_names = get_suite_names(options.protocol, options.source)
    missing = [name for name in suite_names if not (options.data_root / CATALOG[name].directory).is_dir()]
    if missing == suite_names:
        raise NerpError(f"{options.data_root} contains no {options.protocol} dataset; see `nerp datasets`.")
    if missing:
        logger.warning("Not in %s, and excluded: %s. See `nerp datasets`.", options.data_root, ", ".join(missing))
    source = [] if options.protocol == "base-to-novel" else [options.source]
    return source + [name for name in suite_names if name not in missing]
