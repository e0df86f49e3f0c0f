"""Identify the weights of open_clip's tags by content, since a file records neither activation nor preprocessing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nerp.backbones.loading import hub
from nerp.backbones.loading.weight_files import list_shards
from nerp.backbones.spec import describe_architecture
from nerp.errors import NerpError
from nerp.store.file_digests import hash_files
from nerp.store.workspace import Workspace
from nerp.utils.files import load_json, save_json
from nerp.utils.hashing import fingerprint

Tag = dict[str, Any]  # a result of `open_clip.get_pretrained_cfg`

# Keyed by a tag's `hf_hub`. Any other tag can be identified only if its weights are in the Hugging Face cache.
CHECKSUMS = {
    "timm/resnet50_clip.openai/": -866558137665,
    "timm/vit_base_patch16_clip_224.openai/": -1264672444862,
    "timm/vit_base_patch32_clip_224.openai/": -1273084590938,
    "timm/vit_large_patch14_clip_224.openai/": -3571676003488,
}


def find_compatible_tags(config: dict[str, Any]) -> list[Tag]:
    """Return the tags on the hub whose weights can be loaded into a model with `config`."""
    import open_clip

    dimensions = _describe_dimensions(config)
    tags_by_hub_id = {}
    for model_name, tag_name in open_clip.list_pretrained():
        if _describe_dimensions(open_clip.get_model_config(model_name) or {}) == dimensions:
            tag = open_clip.get_pretrained_cfg(model_name, tag_name)
            if tag.get("hf_hub"):
                tags_by_hub_id[tag["hf_hub"]] = tag
    return list(tags_by_hub_id.values())


def identify_tag(workspace: Workspace, weights_path: Path, tags: Sequence[Tag]) -> Tag | None:
    """Return the one of `tags` whose weights equal those in `weights_path`, or None. Nothing is downloaded."""
    checksum = _load_checksum(workspace, weights_path)
    if checksum is None:
        return None
    for tag in tags:
        if CHECKSUMS.get(tag["hf_hub"]) == checksum:
            return tag
    for tag in tags:
        if tag["hf_hub"] in CHECKSUMS:
            continue
        if any(_load_checksum(workspace, path) == checksum for path in hub.find_cached_weights(tag["hf_hub"])):
            return tag
    return None


def compute_checksum(weights_path: Path) -> int:
    """Sum the fp16 bit patterns of the matrices in `weights_path`.

    The sum is the same in open_clip's and transformers' layouts, and for fp16 and fp32 copies.
    """
    import torch

    from nerp.backbones.loading.state_dict import read_state_dict

    tensors = read_state_dict(weights_path).values()
    matrices = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim > 1)
    return sum(int(matrix.half().view(torch.int16).sum()) for matrix in matrices)


def _describe_dimensions(config: dict[str, Any]) -> dict[str, Any]:
    """Describe `config` without its activation, which has no weights, and its image size, which open_clip adapts."""
    return describe_architecture(config) | {"activation": None, "image size": None}


def _load_checksum(workspace: Workspace, weights_path: Path) -> int | None:
    """Return the checksum of `weights_path`, cached in `workspace`, or None if the file cannot be read."""
    digests = hash_files(workspace, [str(path) for path in list_shards(weights_path)])
    cache_path = workspace.cache / "backbones" / f"{fingerprint('checksum', digests)}.json"
    checksum = load_json(cache_path)
    if checksum is None:
        try:
            checksum = compute_checksum(weights_path)
        except NerpError:  # big_vision's format, or corruption that loading reports later
            return None
        save_json(cache_path, checksum)
    return checksum
