"""Read a model directory in the format of open_clip or of transformers."""

from pathlib import Path
from typing import Any

from nerp.backbones.loading.transformers_config import ADAPTER_CONFIG_FILE, CONFIG_FILE, convert_config
from nerp.backbones.loading.weight_files import INDEX_SUFFIX, WEIGHT_SUFFIXES
from nerp.data.text_files import read_json
from nerp.errors import NerpError

OPEN_CLIP_CONFIG_FILE = "open_clip_config.json"
# In each library's order of precedence.
OPEN_CLIP_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
TRANSFORMERS_WEIGHT_FILES = (
    "model.safetensors",
    f"model.safetensors{INDEX_SUFFIX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX_SUFFIX}",
    "model.fp16.safetensors",
    "pytorch_model.fp16.bin",
)
STANDARD_WEIGHT_FILES = OPEN_CLIP_WEIGHT_FILES + TRANSFORMERS_WEIGHT_FILES
OPEN_CLIP_WEIGHT_PATTERNS = ("open_clip_*.safetensors", *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES))


def is_open_clip_directory(directory: Path) -> bool:
    """Return whether `directory` has open_clip's format, which takes precedence if it has both."""
    return (directory / OPEN_CLIP_CONFIG_FILE).is_file()


def has_config(directory: Path) -> bool:
    return any((directory / name).is_file() for name in (OPEN_CLIP_CONFIG_FILE, CONFIG_FILE, ADAPTER_CONFIG_FILE))


def read_config(directory: Path, display_name: str) -> dict[str, Any]:
    """Return the `model_cfg` and optional `preprocess_cfg` of `directory`, which errors call `display_name`."""
    if not has_config(directory):
        raise NerpError(
            f"{display_name} contains neither {OPEN_CLIP_CONFIG_FILE} nor the {CONFIG_FILE} "
            "of a transformers CLIPModel."
        )
    if not is_open_clip_directory(directory):
        return convert_config(directory, display_name)
    config = read_json(directory / OPEN_CLIP_CONFIG_FILE)
    if not isinstance(config, dict) or "model_cfg" not in config:
        raise NerpError(f"The {OPEN_CLIP_CONFIG_FILE} of {display_name} must contain the key model_cfg.")
    return config


def read_adjacent_config(weights_path: Path) -> dict[str, Any] | None:
    """Return the configuration that was saved with `weights_path`, or None.

    A file with a non-standard name may be unrelated to the configuration in its directory.
    """
    directory = weights_path.parent
    if is_open_clip_directory(directory):
        is_related = weights_path.name in STANDARD_WEIGHT_FILES
    else:
        config_path = directory / CONFIG_FILE
        is_related = (
            weights_path.name in TRANSFORMERS_WEIGHT_FILES
            and config_path.is_file()
            and "model_type" in read_json(config_path)  # training scripts also write files named config.json
        )
    return read_config(directory, str(directory)) if is_related else None


def get_weight_file_names(directory: Path) -> tuple[str, ...]:
    """Return the standard names of weight files in the format of `directory`, in order of precedence."""
    return OPEN_CLIP_WEIGHT_FILES if is_open_clip_directory(directory) else TRANSFORMERS_WEIGHT_FILES


def find_weights_file(directory: Path) -> Path:
    patterns = OPEN_CLIP_WEIGHT_PATTERNS if is_open_clip_directory(directory) else TRANSFORMERS_WEIGHT_FILES
    for pattern in patterns:
        matches = sorted(directory.glob(pattern))
        if matches:
            return matches[0]
    raise NerpError(f"{directory} contains no weights file, such as {get_weight_file_names(directory)[0]}.")
