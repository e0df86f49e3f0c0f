"""Validate users' arrays. Each error names the invalid argument."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nerp.utils.arrays import Floats, Ints, as_array


def validate_float_array(values: Any, name: str, *shape: int | None, finite: bool = True) -> Floats:
    """Convert the argument `name` to a float array of `shape`, in which None matches any length."""
    array = _convert_to_array(values, name)
    if array.shape == (0,) and len(shape) == 2:
        array = array.reshape(0, shape[1] or 0)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must contain numbers, got {array.dtype}")
    _check_shape(array, name, shape)
    # min and max reveal NaN and infinities without allocating a second array.
    if finite and not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
        raise ValueError(f"{name} must not contain NaN or infinity")
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def validate_class_indices(
    values: Any, name: str, *shape: int | None, class_count: int | None, min_index: int = 0
) -> Ints:
    """Convert the argument `name` to an int64 array of `shape`, with values in [`min_index`, `class_count`)."""
    array = _convert_to_array(list(values) if isinstance(values, set | frozenset) else values, name)
    if not array.size:
        array = np.empty((0, *(length or 0 for length in shape[1:])), dtype=np.int64)
    _check_shape(array, name, shape)
    index_limit = np.inf if class_count is None else class_count
    if array.dtype.kind not in "iu" or (array < min_index).any() or (array >= index_limit).any():
        upper_bound = f" to {class_count - 1}" if class_count else ""
        raise ValueError(f"{name} must be class indices from {min_index}{upper_bound}")
    return array.astype(np.int64, copy=False)


def count_dimensions(values: Any, name: str) -> int:
    return _convert_to_array(values, name).ndim


def validate_class_vector(values: Any, name: str) -> Floats:
    """Convert the argument `name` to a non-empty vector of finite floats, one for each class."""
    vector = validate_float_array(values, name, None).astype(float)
    if not len(vector):
        raise ValueError(f"{name} must have a number for each class, but is empty")
    return vector


def find_top_classes(logits: Floats) -> tuple[Ints, Floats]:
    """Return each row's top class and its logit. `logits` may contain −inf for an excluded class."""
    top = logits.argmax(axis=1)
    top_logits = logits[np.arange(len(logits)), top]
    if not np.isfinite(top_logits).all():  # argmax stops at a NaN
        raise ValueError("logits must not contain NaN or +inf")
    return top, top_logits


def _convert_to_array(values: Any, name: str) -> NDArray[Any]:
    try:
        return as_array(values)
    except ValueError:
        raise ValueError(f"{name} must be an array, with rows of one length") from None


def _check_shape(array: NDArray[Any], name: str, shape: tuple[int | None, ...]) -> None:
    lengths = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(expected not in (None, actual) for expected, actual in lengths):
        expected_shape = ", ".join("any" if length is None else str(length) for length in shape)
        raise ValueError(f"{name} must have the shape [{expected_shape}], not {list(array.shape)}")
