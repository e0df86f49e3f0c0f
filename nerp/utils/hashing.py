"""Content hashes, from which every cache key is made."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import xxhash


def fingerprint(*values: object) -> str:
    """Hash `values`: plain data, arrays, dataclasses and pydantic models. An object with a `key` is hashed by it.

    Field names are part of the hash, so renaming a field invalidates every cache entry that depends on its type.
    """
    return xxhash.xxh3_128(json.dumps(values, default=_to_json, sort_keys=True).encode()).hexdigest()


def hash_file(path: str | Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - making a Path costs more than hashing a small image
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()


def _to_json(value: Any) -> object:
    if hasattr(value, "key"):
        return value.key
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return value.tolist()
        return [str(value.dtype), value.shape, xxhash.xxh3_128(value.tobytes()).hexdigest()]
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"cannot fingerprint a {type(value).__name__}")
