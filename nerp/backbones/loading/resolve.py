"""Resolve an open_clip name, a local directory or a hub name to a `Backbone`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from nerp.backbones.loading import hub, pretrained_tags
from nerp.backbones.loading.directories import find_weights_file, read_adjacent_config, read_config
from nerp.backbones.loading.weight_files import WEIGHT_SUFFIXES, list_shards, resolve_weights_path
from nerp.backbones.spec import LOCAL_PREFIX, Backbone, describe_architecture
from nerp.errors import NerpError, format_error, format_suggestion
from nerp.images.decode import Preprocess
from nerp.store.file_digests import get_open_error, hash_files
from nerp.store.workspace import Workspace
from nerp.utils.files import load_json, save_json
from nerp.utils.hashing import fingerprint

logger = logging.getLogger(__name__)

CACHE_VERSION = 2  # increment it when a lookup would return a different result

ModelEntry = dict[str, Any]  # `model_cfg`, an optional `preprocess_cfg`, and the path of the `weights`


def resolve_backbone(workspace: Workspace, name: str, pretrained: str) -> Backbone:
    """Return the backbone `name` with the weights `pretrained` (a tag or a file), downloading them if necessary."""
    backbone = resolve_backbone_by_name(workspace, name, pretrained)
    is_file = Path(pretrained).expanduser().is_file()
    return replace_weights(workspace, backbone, Path(backbone.weights)) if is_file else backbone


def resolve_backbone_by_name(workspace: Workspace, name: str, pretrained: str) -> Backbone:
    """Return a backbone with the configuration of `name`, even if the file `pretrained` implies another."""
    name = qualify_backbone_name(workspace, name)
    pretrained_path = Path(pretrained).expanduser()
    weights_override = resolve_weights_path(pretrained_path) if pretrained_path.is_file() else None
    if name.startswith(LOCAL_PREFIX):
        directory = Path(name.removeprefix(LOCAL_PREFIX)).expanduser().resolve()
        if not directory.is_dir():
            raise NerpError(f"The backbone {directory} is not a directory.")
        name = f"{LOCAL_PREFIX}{directory}"
        entry = read_config(directory, str(directory))
        entry["weights"] = weights_override or find_weights_file(directory)
    else:
        entry = _load_model_entry(workspace, name, str(weights_override or pretrained))
    if not weights_override and pretrained.endswith(WEIGHT_SUFFIXES):
        logger.warning("--pretrained %s does not exist, so the weights of %s are used", pretrained, name)

    label = name if ":" in name and not weights_override else f"{name}/{pretrained}"
    backbone = Backbone(name, label, entry["model_cfg"], parse_preprocess(entry), weights="", digest="")
    return attach_weights(workspace, backbone, weights_override or Path(entry["weights"]))


def replace_weights(workspace: Workspace, backbone: Backbone, weights_path: Path) -> Backbone:
    """Return `backbone` with the weights in `weights_path`, and with the settings that they were trained with.

    The weights of an open_clip tag get its activation and preprocessing. For other weights, a configuration that was
    saved with them must match the architecture of `backbone`.
    """
    backbone = attach_weights(workspace, backbone, weights_path)
    tags = _load_or_compute(
        _get_cache_path(workspace, "tags", backbone.config),
        lambda: pretrained_tags.find_compatible_tags(backbone.config),
    )
    is_ambiguous = any(_apply_tag(backbone, tag).key != backbone.key for tag in tags)
    matching_tag = pretrained_tags.identify_tag(workspace, weights_path, tags) if is_ambiguous else None
    if matching_tag:
        return _apply_tag(backbone, matching_tag)

    expected = describe_architecture(backbone.config)
    saved_config = read_adjacent_config(weights_path)
    if saved_config is None:
        if is_ambiguous:
            assumption = f"the activation ({expected['activation']}) and preprocessing of {backbone.name}"
            logger.info("%s matches no known tag; assuming %s (change with --backbone)", weights_path, assumption)
        return backbone
    for setting, value in describe_architecture(saved_config["model_cfg"]).items():
        if value != expected[setting]:
            raise NerpError(
                f"The {setting} of {weights_path} is {value}, but that of {backbone.name} is {expected[setting]}; "
                "set --backbone to the model that the weights were trained from."
            )
    if saved_config.get("preprocess_cfg"):
        return replace(backbone, preprocess=parse_preprocess(saved_config))
    return backbone


def attach_weights(workspace: Workspace, backbone: Backbone, weights_path: Path) -> Backbone:
    """Return `backbone` with the path and digest of `weights_path`, and with its configuration unchanged."""
    shard_paths = [str(path) for path in list_shards(weights_path)]
    digests = hash_files(workspace, shard_paths)
    for path, digest in zip(shard_paths, digests, strict=True):
        open_error = get_open_error(digest)
        if open_error:
            raise NerpError(f"Cannot use {path}: {open_error}.")
    combined_digest = digests[0] if len(digests) == 1 else fingerprint(digests)
    return replace(backbone, weights=str(weights_path), digest=combined_digest)


def parse_preprocess(config: dict[str, Any]) -> Preprocess:
    """Return the preprocessing that the `model_cfg` and `preprocess_cfg` of `config` specify."""
    image_size = config["model_cfg"].get("vision_cfg", {}).get("image_size", 224)
    size = (image_size, image_size) if isinstance(image_size, int) else (image_size[1], image_size[0])
    settings = config.get("preprocess_cfg", {})
    overrides = {key: settings[key] for key in ("interpolation", "resize_mode") if settings.get(key)}
    for key in ("mean", "std"):
        if settings.get(key):
            overrides[key] = tuple(np.broadcast_to(settings[key], 3).tolist())
    return Preprocess(size, **overrides)


def get_open_clip_config(name: str, tag: str) -> dict[str, Any]:
    """Return the `model_cfg` and `preprocess_cfg` of open_clip's model `name`; an unknown `tag` gives the defaults."""
    import open_clip

    model_config = open_clip.get_model_config(name)
    if model_config is None:
        raise NerpError(f"open_clip has no backbone {name!r}{format_suggestion(name, open_clip.list_models())}.")
    tag_config = open_clip.get_pretrained_cfg(name, tag)
    if tag_config.get("quick_gelu"):  # open_clip would only warn, and use the wrong activation
        model_config["quick_gelu"] = True
    return {"model_cfg": model_config, "preprocess_cfg": tag_config}


def qualify_backbone_name(workspace: Workspace, name: str) -> str:
    """Prefix `name` if it is a directory or a repository. open_clip's names take precedence, then directories."""
    if name.startswith((LOCAL_PREFIX, hub.HUB_PREFIX)):
        return name
    if name.startswith((".", "/", "~")):
        return LOCAL_PREFIX + name
    if "/" not in name and not Path(name).is_dir():
        return name
    model_names = _load_or_compute(_get_cache_path(workspace), _list_open_clip_models)
    if name.replace("/", "-") in model_names:
        return name
    family_prefix = name.partition("/")[0].lower() + "-"
    if not Path(name).exists() and any(model_name.lower().startswith(family_prefix) for model_name in model_names):
        return name  # a typo, such as ViT-B/17
    return (hub.HUB_PREFIX if hub.parse_repository_id(name) else LOCAL_PREFIX) + name


def _apply_tag(backbone: Backbone, tag: pretrained_tags.Tag) -> Backbone:
    """Return `backbone` with the activation and preprocessing of `tag`."""
    config = {key: value for key, value in backbone.config.items() if key != "quick_gelu"}
    if tag.get("quick_gelu"):
        config["quick_gelu"] = True
    return replace(backbone, config=config, preprocess=parse_preprocess({"model_cfg": config, "preprocess_cfg": tag}))


def _list_open_clip_models() -> list[str]:
    import open_clip

    return open_clip.list_models()


def _get_cache_path(workspace: Workspace, *key: object) -> Path:
    """Return the cache file of the lookup `key`, with which a repeated run needs neither the network nor open_clip."""
    return workspace.cache / "backbones" / f"{fingerprint(CACHE_VERSION, *key, version('open_clip_torch'))}.json"


def _load_or_compute[T](cache_path: Path, compute: Callable[[], T]) -> T:
    result = load_json(cache_path)
    if result is None:
        result = compute()
        save_json(cache_path, result)
    return result


def _load_model_entry(workspace: Workspace, name: str, pretrained: str) -> ModelEntry:
    """Return the cached entry for `name` and `pretrained`, and fetch it if it or its weights are missing."""
    cache_path = _get_cache_path(workspace, name, pretrained)
    entry = load_json(cache_path)
    if entry is not None and Path(entry["weights"]).exists():
        return entry
    try:
        entry = _fetch_hub_entry(name) if name.startswith(hub.HUB_PREFIX) else _fetch_open_clip_entry(name, pretrained)
    except OSError as error:
        raise NerpError(f"Cannot download the backbone {name}: {format_error(error)}") from None
    save_json(cache_path, entry)
    return entry


def _fetch_hub_entry(name: str) -> ModelEntry:
    weights_path = hub.download_weights(name.removeprefix(hub.HUB_PREFIX))
    return read_config(weights_path.parent, name) | {"weights": str(weights_path)}


def _fetch_open_clip_entry(name: str, pretrained: str) -> ModelEntry:
    import open_clip

    name = name.replace("/", "-")
    config = get_open_clip_config(name, pretrained)
    tag_names = open_clip.list_pretrained_tags_by_model(name)
    if Path(pretrained).is_file():
        # A file records no preprocessing. open_clip defaults to OpenAI's even if no tag uses that, as for SigLIP.
        tag_configs = [get_open_clip_config(name, tag_name) for tag_name in tag_names]
        tags_agree = len({parse_preprocess(tag_config) for tag_config in tag_configs}) == 1
        preprocess_config = tag_configs[0]["preprocess_cfg"] if tags_agree else {}
        return config | {"preprocess_cfg": preprocess_config, "weights": pretrained}

    tag = config["preprocess_cfg"]
    if not tag:
        valid_tags = ", ".join(tag_names) or "none"
        raise NerpError(f"--pretrained {pretrained} is neither a file nor a tag of {name} (its tags: {valid_tags}).")
    cached_paths = hub.find_cached_weights(tag["hf_hub"]) if tag.get("hf_hub") else []
    if cached_paths:
        return config | {"weights": str(cached_paths[0])}
    hub.configure_client()
    return config | {"weights": open_clip.download_pretrained(tag)}
