"""Array types, and small helpers on NumPy arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Pixels = NDArray[np.uint8]
Strings = NDArray[np.object_]


UNLABELLED = -1
CELLS_PER_CHUNK = 1 << 22


def is_tensor(values: object) -> bool:
    """Check by duck typing, so that `import nerp` does not import torch."""
    return hasattr(values, "detach")


def as_array(values: Any) -> NDArray[Any]:
    if is_tensor(values):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bf16
            values = values.float()
    return np.asarray(values)


def convert_to_input_type(reference: Any, values: Ints | Floats) -> Any:
    """Return `values` as a tensor on the device of `reference` if that is a tensor, and otherwise unchanged."""
    if not is_tensor(reference):
        return values
    empty = reference.new_empty(0)
    return (empty.float() if values.dtype.kind == "f" else empty.long()).new_tensor(values)


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def rerank_columns(logits: Floats, columns: Any, replacement: Floats) -> None:
    """Set `logits[:, columns]` to `replacement`, shifted so that each row keeps its maximum over `columns`."""
    if replacement.size:
        logits[:, columns] = replacement + (logits[:, columns].max(axis=1) - replacement.max(axis=1))[:, None]


def normalize_rows(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def make_row_slices(row_count: int, column_count: int) -> list[slice]:
    """Split a [`row_count`, `column_count`] array into row slices of at most `CELLS_PER_CHUNK` cells."""
    size = max(1, CELLS_PER_CHUNK // max(1, column_count))
    return [slice(start, start + size) for start in range(0, row_count, size)]


def subsample_evenly(rows: Ints, max_count: int = 512) -> Ints:
    """Return at most `max_count` evenly spaced entries of `rows`."""
    return rows[:: len(rows) // max_count + 1]


def rank_in_group(groups: Ints) -> Ints:
    """Return each item's index within its group. `groups` must be sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def split_into_batches[T](items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
