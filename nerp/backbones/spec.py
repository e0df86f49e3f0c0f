"""A backbone's configuration and the digest of its weights, which are available without loading it."""

from dataclasses import dataclass
from typing import Any

from nerp.images.decode import Preprocess
from nerp.utils.hashing import fingerprint

LOCAL_PREFIX = "local-dir:"
DEFAULT_NORM_EPSILON = 1e-5
# A configuration with only these keys has the architecture of OpenAI's ViTs, which `nn.towers` implements.
PLAIN_MODEL_KEYS = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
PLAIN_TOWER_KEYS = {
    "vision_cfg": {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio", "norm_kwargs"},
    "text_cfg": {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio", "norm_kwargs"},
}
OPEN_CLIP_VISION_DEFAULTS = {"width": 768, "head_width": 64, "patch_size": 16, "image_size": 224}
OPEN_CLIP_TEXT_DEFAULTS = {"width": 512, "heads": 8, "context_length": 77, "vocab_size": 49408}


@dataclass(frozen=True)
class BackboneShape:
    embedding_dim: int
    text_width: int
    vision_width: int
    block_count: int  # of the shallower tower


@dataclass(frozen=True)
class Backbone:
    name: str  # an open_clip name, or a name with the prefix `local-dir:` or `hf-hub:`
    label: str  # for display
    config: dict[str, Any]  # open_clip's `model_cfg`
    preprocess: Preprocess
    weights: str  # the path of the weights file or of the shard index
    digest: str  # of the weights

    @property
    def key(self) -> str:
        """The cache key, which does not depend on the backbone's name or location."""
        return fingerprint(self.config, self.preprocess, self.digest)

    @property
    def shape(self) -> BackboneShape | None:
        """The dimensions that tuners need, or None if the architecture cannot be tuned."""
        if not _is_plain_vit(self.config):
            return None
        text_config = self.config["text_cfg"]
        vision_config = self.config["vision_cfg"]
        return BackboneShape(
            embedding_dim=self.config["embed_dim"],
            text_width=text_config["width"],
            vision_width=vision_config["width"],
            block_count=min(text_config["layers"], vision_config["layers"]),
        )


def describe_architecture(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `config` that must match for two models to use the same weights, by display name."""
    vision_config = OPEN_CLIP_VISION_DEFAULTS | config.get("vision_cfg", {})
    text_config = OPEN_CLIP_TEXT_DEFAULTS | config.get("text_cfg", {})
    image_size = vision_config["image_size"]
    settings = {
        "embedding size": config.get("embed_dim"),
        "patch size": vision_config["patch_size"],
        "image size": [image_size, image_size] if isinstance(image_size, int) else list(image_size),
        "context length": text_config["context_length"],
        "vocabulary size": text_config["vocab_size"],
    }
    for name, tower in (("vision", vision_config), ("text", text_config)):
        settings |= {
            f"{name} width": tower["width"],
            f"{name} depth": tower.get("layers", 12),
            f"{name} head count": tower.get("heads") or tower["width"] // tower["head_width"],
            f"{name} MLP width": int(tower["width"] * tower.get("mlp_ratio", 4)),
            f"{name} layer-norm epsilon": (tower.get("norm_kwargs") or {}).get("eps", DEFAULT_NORM_EPSILON),
        }
    return settings | {"activation": "quick_gelu" if config.get("quick_gelu") else "gelu"}


def _is_plain_vit(config: dict[str, Any]) -> bool:
    if not config.keys() <= PLAIN_MODEL_KEYS:
        return False
    if not all(tower in config and config[tower].keys() <= keys for tower, keys in PLAIN_TOWER_KEYS.items()):
        return False
    return isinstance(config["vision_cfg"]["layers"], int)  # a ResNet has a list
