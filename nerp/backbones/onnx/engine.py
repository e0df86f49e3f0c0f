"""Run image towers in ONNX Runtime, and store converted ones in the user's cache. Nothing here imports torch."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from nerp.errors import NerpError, format_error
from nerp.images.decode import ImageSource, Preprocess, decode_image
from nerp.utils.arrays import Floats, Pixels
from nerp.utils.files import remove_stale_temporaries, write_atomically
from nerp.utils.hashing import fingerprint
from nerp.utils.unreadable import Row, Unreadable

logger = logging.getLogger(__name__)

CONVERSION_VERSION = 1  # increment it when a change to the towers or to their conversion changes the converted model
MODEL_FILENAME = "tower.onnx"
MAX_CACHED_TOWERS = 8
PROVIDERS = ["CPUExecutionProvider"]
TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"

_import_lock = threading.Lock()


class Engine:
    """A converted image tower. Each call uses one core, and several threads may call it concurrently."""

    def __init__(self, directory: Path, *, prepack: bool = True) -> None:
        """Load the tower in `directory`. Without `prepack`, it starts sooner and runs slightly slower."""
        onnxruntime = import_onnx_runtime()
        options = _create_session_options(prepack=prepack)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # see `optimize_model`
        self._session = onnxruntime.InferenceSession(directory / MODEL_FILENAME, options, providers=PROVIDERS)
        fields = json.loads(self._session.get_modelmeta().custom_metadata_map["preprocess"])
        tuple_fields = {name: tuple(fields[name]) for name in ("size", "mean", "std")}
        self.preprocess = Preprocess(**fields | tuple_fields)

    @classmethod
    def load_cached(cls, key: str, precision: str, *, prepack: bool = True) -> Self | None:
        """Load the tower that was converted under `key`, or return None if it is missing or corrupt."""
        directory = _get_tower_directory(key, precision)
        if not os.path.isdir(directory):  # noqa: PTH112 - Path raises without permission
            return None
        try:
            engine = cls(directory, prepack=prepack)
        except Exception as error:  # ONNX Runtime's errors have no other common base class
            logger.warning("Cannot load the converted model in %s (%s)", directory, format_error(error))
            return None
        with suppress(OSError):
            os.utime(directory)  # eviction is by modification time
        return engine

    @classmethod
    def load_or_convert(cls, key: str, precision: str, convert: Callable[[Path], None]) -> Self:
        """Load the tower of `key` from the cache. On a miss, first call `convert` with the directory to write."""
        from filelock import FileLock

        if engine := cls.load_cached(key, precision):
            return engine
        import_onnx_runtime()  # before the exporter can
        directory = _get_tower_directory(key, precision)
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.parent / "lock"):
                if engine := cls.load_cached(key, precision):  # another process has just converted it
                    return engine
                logger.info("Converting the image tower for ONNX Runtime; it is cached in %s", directory.parent)
                _evict_lru_entries(directory)
                with write_atomically(directory) as temporary_directory:
                    temporary_directory.mkdir()
                    convert(temporary_directory)
                return cls(directory)
        except OSError as error:
            logger.warning("%s The image tower is converted at each start; set XDG_CACHE_HOME.", format_error(error))
        with TemporaryDirectory(prefix="nerp-", ignore_cleanup_errors=True) as uncached_directory:
            convert(Path(uncached_directory))
            return cls(Path(uncached_directory))

    def __call__(self, pixels: Pixels | Floats) -> Floats:
        """Map `pixels` [B, H, W, 3] in [0, 255] to features [B, D]."""
        return self._session.run(None, {"pixels": pixels.astype(np.float32)})[0]

    def encode_images(self, images: Sequence[ImageSource]) -> list[Row]:
        """Decode and encode `images`, one for each core at a time."""
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            return list(executor.map(self._encode_image, images))

    def _encode_image(self, image: ImageSource) -> Row:
        pixels = decode_image(image, self.preprocess)
        if isinstance(pixels, Unreadable):
            return pixels
        return check_finite(self(pixels[None]))[0]


def optimize_model(source: Path, directory: Path) -> None:
    """Write `source` to `directory` with ONNX Runtime's portable graph optimizations, to save them at each start."""
    onnxruntime = import_onnx_runtime()
    options = _create_session_options(prepack=False)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(directory / MODEL_FILENAME)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    disabled = ["SkipLayerNormFusion"]  # the fused kernel takes several times as long as its parts
    try:
        onnxruntime.InferenceSession(source, options, providers=PROVIDERS, disabled_optimizers=disabled)
    except Exception as error:  # even a full disk raises one of ONNX Runtime's own exception types
        raise OSError(0, format_error(error), str(directory)) from error


@cache
def import_onnx_runtime() -> Any:
    """Import `onnxruntime` with its telemetry disabled. Call this before any other library can import it."""
    # ONNX Runtime reads the variable once, during the import, and applies it for the lifetime of the process.
    with _import_lock:
        previous_value = os.environ.get(TELEMETRY_VARIABLE)
        os.environ[TELEMETRY_VARIABLE] = "1"
        try:
            import onnxruntime

            onnxruntime.disable_telemetry_events()  # in case the program has imported it already
        finally:
            if previous_value is None:
                del os.environ[TELEMETRY_VARIABLE]
            else:
                os.environ[TELEMETRY_VARIABLE] = previous_value
    return onnxruntime


def check_finite(features: Floats) -> Floats:
    if not np.isfinite(features).all():
        raise NerpError("The model's features are not finite; check its weights, or try --precision fp32.")
    return features


def _create_session_options(*, prepack: bool) -> Any:
    options = import_onnx_runtime().SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # errors are raised, so they need not be logged
    options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    return options


def _get_tower_directory(key: str, precision: str) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 - Path may raise
    return root / "nerp/towers" / fingerprint(CONVERSION_VERSION, version("onnxruntime"), key, precision)


def _evict_lru_entries(directory: Path) -> None:
    """Delete a corrupt tower in `directory`, stale temporaries beside it, and the least recently used towers."""
    shutil.rmtree(directory, ignore_errors=True)
    remove_stale_temporaries([directory.parent])
    towers = directory.parent.glob("[0-9a-f]" * len(directory.name))
    newest_first = sorted(towers, key=lambda tower: tower.stat().st_mtime, reverse=True)
    for tower in newest_first[MAX_CACHED_TOWERS - 1 :]:
        shutil.rmtree(tower, ignore_errors=True)
