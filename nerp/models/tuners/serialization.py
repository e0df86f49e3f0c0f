"""The file format of tuned models: safetensors, with the recipe in the header."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nerp.backbones.spec import Backbone
from nerp.errors import NerpError
from nerp.models.tuners.base import Tuner
from nerp.utils.files import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TunerFile:
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]  # empty for a safetensors file that nerp did not write


def save_tuner(path: Path, tuner: Tuner, backbone: Backbone, dataset: str, seed: int) -> None:
    metadata = {
        "format": FORMAT_VERSION,
        "tuner": tuner.name,
        "recipe": tuner.recipe.model_dump(),
        "backbone": backbone.label,
        "backbone_digest": backbone.digest,
        "dataset": dataset,
        "seed": seed,
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(dict(tuner.state_dict()), metadata={"nerp": json.dumps(metadata)}))


def read_tuner_file(path: Path) -> TunerFile | None:
    """Read the file at `path`. Return None if it is missing or corrupt."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = json.loads((file.metadata() or {}).get("nerp", "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, SafetensorError):
        return None
    if metadata.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise NerpError(f"{path} was saved by a newer nerp; upgrade to load it.")
    return TunerFile(tensors, metadata)
