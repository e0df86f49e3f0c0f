"""Resolve and read `--checkpoint`: a Dassl checkpoint, a tuned model saved by nerp, or full CLIP weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nerp.backbones.loading import directories, hub
from nerp.backbones.loading.state_dict import read_state_dict, strip_wrapper_prefixes
from nerp.backbones.loading.transformers_weights import is_transformers_state_dict
from nerp.backbones.loading.weight_files import resolve_weights_path
from nerp.backbones.spec import LOCAL_PREFIX
from nerp.data.text_files import read_lines
from nerp.errors import NerpError, format_truncated_list
from nerp.models.tuners.base import StateDict, Tuner
from nerp.models.tuners.registry import TUNERS, get_tuner_class
from nerp.models.tuners.serialization import read_tuner_file

# The first pattern that matches any key identifies the method. CoCoOp and TCP differ only in shapes.
KEY_PATTERNS = {
    "mmrl": r"compound_rep_tokens",
    "mma": r"^(shared|text|visual)_adapter\.",
    "maple": r"^prompt_learner\.(proj\.|compound_prompt)",
    "promptsrc": r"^image_encoder\..*VPT",
    "cocoop": r"^meta_net\.",
    "coop": r"^(ctx|token_prefix)$",
    "finetuned": r"^visual\.",
}
# Frozen copies of CLIP, and embeddings of the training classes' names.
IGNORED_KEYS = re.compile(
    r"^(prompt_learner\.|representation_learner\.)?"
    r"(token_prefix|token_suffix|token_embedding|tokenized_prompts|prompt_embeddings|logit_scale"
    r"|(image_encoder|text_encoder|ZS_image_encoder|clip_model)\..*)$"
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    method: str
    tensors: StateDict
    recipe: Mapping[str, Any]  # the recipe values that the file records
    backbone_digest: str | None = None  # only nerp's format records the backbone

    def load_into(self, tuner: Tuner) -> None:
        """Validate the tensors' names, shapes and values, and load them into `tuner`."""
        is_native = self.backbone_digest is not None
        parameters = tuner.state_dict()
        names_by_key = {name if is_native else tuner.to_original_name(name): name for name in parameters}
        missing_keys = [key for key in names_by_key if key not in self.tensors]
        if missing_keys:
            keys = format_truncated_list(missing_keys)
            raise NerpError(f"{self.path} is a checkpoint of {self.method}, but is missing the tensor {keys}.")
        for key, name in names_by_key.items():
            shape = list(self.tensors[key].shape)
            expected_shape = list(parameters[name].shape)
            if shape != expected_shape:
                raise NerpError(f"In {self.path}, {key} has shape {shape}; this backbone requires {expected_shape}.")
            if not self.tensors[key].isfinite().all():
                raise NerpError(f"In {self.path}, {key} contains values that are not finite.")
        unexpected_keys = [key for key in self.tensors if key not in names_by_key and not IGNORED_KEYS.match(key)]
        if unexpected_keys:
            keys = format_truncated_list(unexpected_keys)
            raise NerpError(f"{self.path} contains unexpected keys for {self.method}: {keys}.")
        tuner.load_state_dict({name: self.tensors[key] for key, name in names_by_key.items()})


def read_checkpoint(pattern: str, *, dataset: str, seed: int) -> Checkpoint:
    name = pattern.replace("{dataset}", dataset).replace("{seed}", str(seed))
    location = Path(name.removeprefix(LOCAL_PREFIX)).expanduser()
    # `pattern` is parsed, not `name`: with a {seed} it is a path, unless it has the hub's prefix.
    if not hub.parse_repository_id(pattern):
        location = location.absolute()  # Path drops the dot of ./a/b
    path = resolve_checkpoint_path(location)
    if path.suffix == ".safetensors":
        tuner_file = read_tuner_file(path)
        if tuner_file is None:
            raise NerpError(f"{path} is corrupt or is not a safetensors file.")
        tensors = tuner_file.tensors
        metadata = tuner_file.metadata
        if metadata:
            return Checkpoint(path, metadata["tuner"], tensors, metadata["recipe"], metadata["backbone_digest"])
    else:
        tensors = read_state_dict(path)

    tensors = strip_wrapper_prefixes(tensors)
    if is_transformers_state_dict(path, tensors):
        return Checkpoint(path, "finetuned", {}, {})
    try:
        method = _identify_method(tensors)
        if method not in TUNERS:
            return Checkpoint(path, method, {}, {})  # full CLIP weights, which the encoder loads
        return Checkpoint(path, method, tensors, get_tuner_class(method).infer_recipe_values(tensors))
    except KeyError as error:
        raise NerpError(f"{path} is missing the tensor {error}.") from None
    except (TypeError, IndexError):
        raise NerpError(f"{path} contains a tensor whose shape is invalid for its key.") from None
    except NerpError as error:
        raise NerpError(f"Cannot use {path}: {error}.") from None


def resolve_checkpoint_path(path: Path) -> Path:
    """Resolve `path` to a weights file, or to the index of sharded weights.

    `path` is a file, a Dassl run directory or its subdirectory, a CLIP directory or a hub repository.
    """
    if path.is_file():
        return resolve_weights_path(path)
    if repository := hub.parse_repository_id(path.as_posix()):
        return hub.download_weights(repository)
    if not path.is_dir():
        raise NerpError(f"The checkpoint {path} does not exist.")
    files = [*path.glob("model*.pth.tar*")] or [*path.glob("*/model*.pth.tar*")]
    if not files and directories.has_config(path):
        directories.read_config(path, str(path))  # rejects other model types
        return resolve_weights_path(directories.find_weights_file(path))
    pointer_files = {file.with_name("checkpoint") for file in files}
    if len(pointer_files) == 1:
        pointer_file = pointer_files.pop()  # Dassl writes the name of the latest checkpoint there
        if pointer_file.is_file():
            files = [file for file in files if file.name in read_lines(pointer_file)] or files
    if len(files) != 1:
        matches = format_truncated_list(sorted(str(file.relative_to(path)) for file in files)) or "none"
        raise NerpError(
            f"{path} must contain a config.json or one model.pth.tar-EPOCH, found {matches}; specify the file."
        )
    return files[0].resolve()


def _identify_method(tensors: StateDict) -> str:
    for method, pattern in KEY_PATTERNS.items():
        if any(re.search(pattern, name) for name in tensors):
            if method == "cocoop" and len(tensors["meta_net.linear2.weight"]) == 4 * tensors["ctx"].shape[-1]:
                return "tcp"
            return method
    raise NerpError(f"its keys ({format_truncated_list(list(tensors))}) match neither a CLIP nor a known tuner")
