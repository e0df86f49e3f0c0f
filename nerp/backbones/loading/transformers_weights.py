"""Convert the state dict of a transformers `CLIPModel` to open_clip's layout."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nerp.errors import NerpError

TOWER_PREFIXES = {"vision_model", "text_model"}
KEY_REPLACEMENTS = {
    "vision_model.embeddings.class_embedding": "visual.class_embedding",
    "vision_model.embeddings.patch_embedding": "visual.conv1",
    "vision_model.embeddings.position_embedding.weight": "visual.positional_embedding",
    "vision_model.pre_layrnorm": "visual.ln_pre",  # sic
    "vision_model.encoder.layers": "visual.transformer.resblocks",
    "vision_model.post_layernorm": "visual.ln_post",
    "text_model.embeddings.token_embedding": "token_embedding",
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.encoder.layers": "transformer.resblocks",
    "text_model.final_layer_norm": "ln_final",
    ".self_attn.": ".attn.",
    ".layer_norm": ".ln_",
    ".mlp.fc1.": ".mlp.c_fc.",
    ".mlp.fc2.": ".mlp.c_proj.",
}
TRANSPOSED_KEYS = {"visual_projection.weight": "visual.proj", "text_projection.weight": "text_projection"}


def is_transformers_state_dict(path: Path, keys: Collection[str]) -> bool:
    """Return whether `keys`, read from `path`, are a `CLIPModel`'s. Reject adapters and partial models."""
    if any(re.search(r"(vision|text)_model\..*\.lora_", key) for key in keys):
        raise NerpError(f"{path} contains a LoRA adapter; save the model after PEFT's merge_and_unload().")
    if re.search(r"model-\d{5}-of-\d{5}\.", path.name):
        raise NerpError(f"{path} is one shard of a model; pass its directory or its index file.")
    towers = TOWER_PREFIXES & {key.partition(".")[0] for key in keys}
    if len(towers) == 1:
        raise NerpError(f"{path} contains only the {towers.pop()} of a CLIP, but both towers are required.")
    return bool(towers)


def convert_state_dict(path: Path, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert `state_dict`, read from `path`. Unknown keys are kept, so that `load_state_dict` rejects them."""
    converted = {}
    for key, tensor in state_dict.items():
        qkv_match = re.fullmatch(r"(.*\.self_attn\.)[qkv]_proj\.(weight|bias)", key)
        if key in TRANSPOSED_KEYS:
            converted[TRANSPOSED_KEYS[key]] = tensor.T
        elif qkv_match:
            prefix, parameter_name = qkv_match.groups()
            fused_key = _rename_key(f"{prefix}in_proj_{parameter_name}")
            if fused_key not in converted:
                try:
                    projections = [state_dict[f"{prefix}{letter}_proj.{parameter_name}"] for letter in "qkv"]
                except KeyError as error:
                    raise NerpError(f"{path} is missing the tensor {error}.") from None
                converted[fused_key] = torch.cat(projections)
        elif not key.endswith(".position_ids"):  # a constant buffer, which older versions of transformers saved
            converted[_rename_key(key)] = tensor
    return converted


def _rename_key(key: str) -> str:
    for transformers_name, open_clip_name in KEY_REPLACEMENTS.items():
        key = key.replace(transformers_name, open_clip_name)
    return key
