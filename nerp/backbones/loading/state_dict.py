"""Read state dicts from weight files without executing pickled code."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nerp.backbones.loading.weight_files import list_shards
from nerp.errors import NerpError


class _Placeholder:
    """Replaces a pickled optimizer or scheduler, so that none of its code runs."""

    def __setstate__(self, state: object) -> None:
        pass


SAFE_GLOBALS: list[Any] = [
    dict,
    defaultdict,
    (_Placeholder, "torch.optim.sgd.SGD"),
    (_Placeholder, "torch.optim.adam.Adam"),
    (_Placeholder, "torch.optim.adamw.AdamW"),
    (_Placeholder, "torch.optim.lr_scheduler.CosineAnnealingLR"),
]


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the tensors in `path`, memory-mapped if the format allows, so that inspecting the keys is cheap."""
    state_dict: dict[str, Tensor] = {}
    for shard_path in list_shards(path):
        state_dict |= _read_shard(shard_path)
    return state_dict


def is_safetensors(path: Path) -> bool:
    """Detect the format of `path` by suffix or content, since files in the Hugging Face cache have no suffix."""
    with path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(10)[8:] == b'{"'  # an 8-byte length, then JSON


def strip_wrapper_prefixes(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` without the key prefixes that `torch.compile` and `DistributedDataParallel` add."""
    return {re.sub(r"\b_orig_mod\.", "", name).removeprefix("module."): tensor for name, tensor in state_dict.items()}


def _read_shard(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise NerpError(f"{path} does not exist.")
    try:
        return load_file(path) if is_safetensors(path) else _unpickle_state_dict(path)
    except (OSError, SafetensorError):
        raise NerpError(f"{path} is damaged or is not a safetensors file.") from None


def _unpickle_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals(SAFE_GLOBALS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (UnpicklingError, RuntimeError, OSError, EOFError, KeyError, IndexError, ValueError) as error:
        unsafe_global = re.search(r"GLOBAL (\S+)", str(error))
        if unsafe_global:
            raise NerpError(f"{path} contains a pickled {unsafe_global[1]}, which is not safe to load.") from None
        raise NerpError(f"{path} is damaged or is not a PyTorch checkpoint.") from None
    state_dict = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(state_dict, dict):
        raise NerpError(f"{path} contains no state_dict.")
    return {str(name): tensor for name, tensor in state_dict.items() if isinstance(tensor, Tensor)}
