"""Run NumPy code on torch tensors, so that the correctors can be traced without a second implementation.

Only the functions that they use are supported. Any other raises a `TypeError`, as does a branch on a traced value.
"""

import copy
import operator
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

# Functions that torch has under the same name, with the same arguments.
SHARED_FUNCTION_NAMES = {
    *("exp", "log", "sqrt", "isnan"),
    *("argmax", "argmin", "mean", "sum", "any", "all", "clip", "reshape", "where", "stack", "hstack", "column_stack"),
}
OPERATORS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "power": "pow",
    "negative": "neg",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "matmul": "matmul",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "invert": "invert",
}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in SHARED_FUNCTION_NAMES},
    **{name: getattr(operator, operator_name) for name, operator_name in OPERATORS.items()},
    "max": torch.amax,
    "min": torch.amin,
    "copy": torch.clone,
    "norm": lambda x, axis, keepdims: torch.linalg.vector_norm(x, dim=axis, keepdim=keepdims),
    "sort": lambda x, axis: x.sort(axis).values,
    "argpartition": lambda x, kth, axis: x.argsort(axis),
    "take_along_axis": lambda x, indices, axis: x.gather(axis, indices),
    "empty_like": lambda x, dtype, shape: x.new_zeros(shape, dtype=_to_tensor(np.empty(0, dtype)).dtype),
}


class TracedArray(NDArrayOperatorsMixin):
    """A tensor that implements NumPy's array protocols."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.size = tensor.numel()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        result = _call_torch(ufunc.__name__ if method == "__call__" else method, *inputs)
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "TracedArray":
        return _call_torch(function.__name__, *args, **kwargs)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a traced array has no values")

    __bool__ = __array__

    def __getattr__(self, name: str) -> Callable[..., "TracedArray"]:
        if name not in FUNCTIONS:
            raise AttributeError(f"{name} cannot be traced")
        if name == "reshape":
            return lambda *shape: _call_torch(name, self, shape)
        return lambda *args, **kwargs: _call_torch(name, self, *args, **kwargs)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> "TracedArray":
        return TracedArray(self.tensor[_to_tensor(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        key = _to_tensor(key)
        value = _to_tensor(value)
        if isinstance(key, Tensor) and key.dtype == torch.bool:  # mask indexing has a data-dependent shape
            self.tensor.masked_fill_(key, value)
        else:
            self.tensor[key] = value


class IndexableArray(np.ndarray):
    """A constant array that accepts a `TracedArray` as an index."""

    def __getitem__(self, key: Any) -> Any:
        return TracedArray(_to_tensor(self))[key] if isinstance(key, TracedArray) else super().__getitem__(key)


def make_indexable[T](fitted: T) -> T:
    """Return a copy of the dataclass `fitted` in which every array is an `IndexableArray`."""
    if isinstance(fitted, np.ndarray):
        return fitted.view(IndexableArray)  # type: ignore[return-value]
    if is_dataclass(fitted):
        fitted = copy.copy(fitted)
        vars(fitted).update({name: make_indexable(value) for name, value in vars(fitted).items()})
    return fitted


def _call_torch(name: str, *args: Any, **kwargs: Any) -> TracedArray:
    if name not in FUNCTIONS:
        raise TypeError(f"NumPy's {name} cannot be traced")
    return TracedArray(FUNCTIONS[name](*_to_tensor(args), **kwargs))


def _to_tensor(value: Any) -> Any:
    """Convert the arrays in `value` to tensors. Floats become fp32, since some ONNX engines have no fp64."""
    if isinstance(value, TracedArray):
        return value.tensor
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(np.array(value, {"f": np.float32, "b": bool}.get(value.dtype.kind, np.int64)))
    return type(value)(map(_to_tensor, value)) if isinstance(value, tuple | list) else value
