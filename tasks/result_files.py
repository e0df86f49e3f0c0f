"""The files of cached stage results. They are Prefect's result records, so runs with and without a server share them.

A workspace may come from someone else, so loading a result must not run code.
"""

import pickle
import sys
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from nerp.correctors.base import Corrector
from nerp.utils.files import load_json, save_json

SERIALIZER_TYPE = "nerp-arrays"
ALLOWED_NUMPY_NAMES = ("dtype", "ndarray", "scalar", "_frombuffer", "_reconstruct")


def read_or_compute[T](path: Path, compute: Callable[[], T]) -> T:
    """Return the result in `path`. If it is missing or corrupt, call `compute` and write its result there."""
    with suppress(Exception):  # a corrupt pickle can raise any error
        return deserialize_result(load_json(path)["result"])
    result = compute()
    metadata = {"storage_key": str(path), "serializer": {"type": SERIALIZER_TYPE}}
    save_json(path, {"metadata": metadata, "result": serialize_result(result).decode()})
    return result


def discard_foreign_result(path: Path) -> None:
    """Delete `path` unless it names nerp's serializer, since Prefect would load it with whichever one it names."""
    match load_json(path):
        case {"metadata": {"serializer": {"type": serializer_type}}} if serializer_type == SERIALIZER_TYPE:
            return
    path.unlink(missing_ok=True)


def serialize_result(result: Any) -> bytes:
    return b64encode(zlib.compress(pickle.dumps(result), level=1))  # zlib adds a checksum


def deserialize_result(blob: bytes | str) -> Any:
    return _RestrictedUnpickler(BytesIO(zlib.decompress(b64decode(blob)))).load()


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only NumPy arrays, nerp's dataclasses and correctors."""

    def find_class(self, module: str, name: str) -> Any:
        value = getattr(sys.modules.get(module), name, None)
        package = module.partition(".")[0]
        if package == "numpy" and name in ALLOWED_NUMPY_NAMES:
            return value
        if isinstance(value, type) and is_dataclass(value) and (package == "nerp" or issubclass(value, Corrector)):
            return value
        raise pickle.UnpicklingError(f"{module}.{name} is not an array or one of nerp's dataclasses")
