"""Serialize a backbone's architecture and preprocessing, and restore them for weights that may have moved."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nerp.backbones.loading import hub
from nerp.backbones.loading.resolve import (
    attach_weights,
    get_open_clip_config,
    parse_preprocess,
    qualify_backbone_name,
    resolve_backbone_by_name,
)
from nerp.backbones.loading.weight_files import resolve_weights_path
from nerp.backbones.spec import Backbone
from nerp.errors import NerpError
from nerp.store.workspace import Workspace
from nerp.utils.hashing import fingerprint

NetworkConfig = dict[str, Any]  # the `model_cfg` and `preprocess_cfg` of an open_clip_config.json, and their `hash`


def serialize_network(backbone: Backbone) -> NetworkConfig:
    return _add_hash({"model_cfg": backbone.config, "preprocess_cfg": vars(backbone.preprocess)})


def infer_legacy_network(name: str, pretrained: str) -> NetworkConfig | None:
    """Return the network that release 0.2.0, which stored none, used for `name` and `pretrained`.

    Return None for a directory or a hub name, which has a configuration file.
    """
    if ":" in name:
        return None
    return _add_hash(get_open_clip_config(name.replace("/", "-"), pretrained))


def restore_backbone(
    workspace: Workspace, name: str, pretrained: str, digest: str, network: NetworkConfig | None
) -> Backbone:
    """Locate weights by `name` and `pretrained`, verify their `digest`, and apply `network` unless it is None."""
    pretrained_path = Path(pretrained).expanduser()
    if network and pretrained_path.is_file():  # the files of `name` need not exist
        qualified_name = qualify_backbone_name(workspace, name)
        _verify_hash(network)
        backbone = Backbone(qualified_name, f"{name}/{pretrained}", {}, parse_preprocess(network), "", "")
        backbone = attach_weights(workspace, backbone, resolve_weights_path(pretrained_path))
    else:
        backbone = resolve_backbone_by_name(workspace, name, pretrained)
    if backbone.digest != digest and ":" in backbone.name:  # 0.2.0 stored a --pretrained file that it ignored
        with suppress(NerpError):
            backbone = resolve_backbone_by_name(workspace, backbone.name, "")
    _verify_digest(backbone, digest)
    return _apply_network(backbone, network)


def restore_finetuned(
    workspace: Workspace, frozen: Backbone, source: str, digest: str, network: NetworkConfig | None
) -> Backbone:
    """Return `frozen` with the weights of `source` (a path or a hub name), and with `network` unless it is None."""
    repository = hub.parse_repository_id(source)
    weights_path = hub.download_weights(repository) if repository else Path(source)
    backbone = attach_weights(workspace, frozen, weights_path)
    _verify_digest(backbone, digest)
    return _apply_network(backbone, network)


def _verify_digest(backbone: Backbone, expected_digest: str) -> None:
    if backbone.digest != expected_digest:
        raise NerpError(
            f"The model was fitted on other weights than {backbone.weights}; pass the original weights with --backbone."
        )


def _apply_network(backbone: Backbone, network: NetworkConfig | None) -> Backbone:
    if not network:
        return backbone
    _verify_hash(network)
    return replace(backbone, config=network["model_cfg"], preprocess=parse_preprocess(network))


def _add_hash(network: NetworkConfig) -> NetworkConfig:
    content = {key: network.get(key) for key in ("model_cfg", "preprocess_cfg")}
    return content | {"hash": fingerprint(content)}


def _verify_hash(network: NetworkConfig) -> None:
    if network != _add_hash(network):
        raise NerpError("The network in the model's model.json was edited; copy the model again, or fit it again.")
