"""Convert the configuration files of a transformers `CLIPModel` to open_clip's format."""

import math
from pathlib import Path
from typing import Any

from PIL import Image

from nerp.backbones.spec import DEFAULT_NORM_EPSILON
from nerp.data.text_files import read_json
from nerp.errors import NerpError
from nerp.images.decode import Preprocess

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
PROCESSOR_CONFIG_FILE = "processor_config.json"
PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TOKENIZER_FILE = "tokenizer.json"
VOCABULARY_FILE = "vocab.json"
CONFIG_FILES = (
    CONFIG_FILE,
    ADAPTER_CONFIG_FILE,
    PROCESSOR_CONFIG_FILE,
    PREPROCESSOR_CONFIG_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCABULARY_FILE,
)

# Some versions of transformers omit default values from config.json.
COMMON_DEFAULTS = {"num_hidden_layers": 12, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
TOWER_DEFAULTS: dict[str, dict[str, Any]] = {
    "text": {
        **COMMON_DEFAULTS,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "max_position_embeddings": 77,
        "vocab_size": 49408,
        "eos_token_id": 49407,
    },
    "vision": {
        **COMMON_DEFAULTS,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 32,
        "num_channels": 3,
    },
}
SUPPORTED_VALUES = {
    "hidden_act": ("quick_gelu", "gelu"),
    "vocab_size": (49408,),
    "eos_token_id": (49407, 2),  # older configurations have 2, which transformers reads as the highest id
    "num_channels": (3,),
}
# A retrained vocabulary may have the same size as CLIP's, but not these ids.
CLIP_TOKEN_IDS = {"a</w>": 320, "photo</w>": 1125, "cat</w>": 2368, "<|endoftext|>": 49407}


def convert_config(directory: Path, display_name: str) -> dict[str, Any]:
    """Return the equivalent of open_clip_config.json for `directory`, which errors call `display_name`."""
    try:
        if (directory / ADAPTER_CONFIG_FILE).is_file():
            raise NerpError("it is a LoRA or other PEFT adapter; save the model after merge_and_unload()")
        model_config = _convert_model_config(read_json(directory / CONFIG_FILE))
        _validate_tokenizer(directory)
        # transformers 5 nests the image processor's settings in the processor's.
        nested_settings = _read_optional_json(directory / PROCESSOR_CONFIG_FILE).get("image_processor")
        settings = nested_settings or _read_optional_json(directory / PREPROCESSOR_CONFIG_FILE)
        image_size = model_config["vision_cfg"]["image_size"]
        preprocess_config = _convert_image_processor(settings, image_size) if settings else {}
    except NerpError as error:
        raise NerpError(f"Cannot use {display_name}: {str(error).rstrip('.')}.") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise NerpError(f"Cannot use {display_name}: its configuration is malformed ({error}).") from None
    return {"model_cfg": model_config, "preprocess_cfg": preprocess_config}


def _read_optional_json(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}


def _convert_model_config(config: dict[str, Any]) -> dict[str, Any]:
    model_type = config.get("model_type")
    if model_type != "clip":
        raise NerpError(f"its model_type is {model_type!r}, but only a complete CLIPModel ('clip') can be converted")
    if "AutoModel" in config.get("auto_map", {}):
        raise NerpError("its auto_map refers to custom model code, which is not executed")
    text = _get_tower_settings(config, "text")
    vision = _get_tower_settings(config, "vision")
    if text["hidden_act"] != vision["hidden_act"]:
        raise NerpError(f"its towers differ in hidden_act ({text['hidden_act']!r} and {vision['hidden_act']!r})")
    return {
        "embed_dim": int(config.get("projection_dim", 512)),
        "quick_gelu": text["hidden_act"] == "quick_gelu",
        "vision_cfg": {
            **_convert_block_settings(vision),
            "head_width": vision["hidden_size"] // vision["num_attention_heads"],
            "image_size": int(vision["image_size"]),
            "patch_size": int(vision["patch_size"]),
        },
        "text_cfg": {
            **_convert_block_settings(text),
            "heads": int(text["num_attention_heads"]),
            "context_length": int(text["max_position_embeddings"]),
            "vocab_size": text["vocab_size"],
        },
    }


def _get_tower_settings(config: dict[str, Any], tower: str) -> dict[str, Any]:
    """Return the validated settings of `tower` ("text" or "vision") in `config`, including defaults."""
    overrides = config.get(f"{tower}_config_dict")  # in transformers, this legacy key takes precedence
    if overrides is None:
        overrides = config.get(f"{tower}_config") or {}
    settings = TOWER_DEFAULTS[tower] | overrides
    for key, values in SUPPORTED_VALUES.items():
        if key in TOWER_DEFAULTS[tower] and settings[key] not in values:
            expected = " or ".join(map(repr, values))
            raise NerpError(f"its {tower} tower's {key} is {settings[key]!r}, expected {expected}")
    return settings


def _convert_block_settings(settings: dict[str, Any]) -> dict[str, Any]:
    width = settings["hidden_size"]
    mlp_width = settings["intermediate_size"]
    mlp_ratio = mlp_width / width
    if int(width * mlp_ratio) < mlp_width:  # open_clip rounds this product down
        mlp_ratio = math.nextafter(mlp_ratio, math.inf)
    block_config = {"layers": int(settings["num_hidden_layers"]), "width": width, "mlp_ratio": mlp_ratio}
    epsilon = float(settings["layer_norm_eps"])
    if epsilon != DEFAULT_NORM_EPSILON:
        block_config["norm_kwargs"] = {"eps": epsilon}
    return block_config


def _validate_tokenizer(directory: Path) -> None:
    class_name = _read_optional_json(directory / TOKENIZER_CONFIG_FILE).get("tokenizer_class") or "CLIPTokenizer"
    if class_name.removesuffix("Fast") != "CLIPTokenizer":
        raise NerpError(f"its tokenizer_class is {class_name}, expected CLIPTokenizer")
    embedded_vocabulary = _read_optional_json(directory / TOKENIZER_FILE).get("model", {}).get("vocab")
    vocabulary = embedded_vocabulary or _read_optional_json(directory / VOCABULARY_FILE)
    if vocabulary and not CLIP_TOKEN_IDS.items() <= dict(vocabulary).items():
        raise NerpError("its tokenizer's vocabulary is not CLIP's")


def _convert_image_processor(settings: dict[str, Any], image_size: int) -> dict[str, Any]:
    settings = {key: value for key, value in settings.items() if value is not None}
    for flag in ("do_resize", "do_rescale"):
        if not settings.get(flag, True):
            raise NerpError(f"its image processor's {flag} is false, expected true")
    rescale_factor = settings.get("rescale_factor", 1 / 255)
    if not math.isclose(rescale_factor, 1 / 255, rel_tol=1e-4):
        raise NerpError(f"its image processor's rescale_factor is {rescale_factor}, expected 1/255")

    square_sizes = ({"height": image_size, "width": image_size}, [image_size, image_size])
    size = settings.get("size", 224)
    is_square = size in square_sizes
    if not is_square and size not in (image_size, {"shortest_edge": image_size}):
        raise NerpError(f"its image processor's size is {size}, but the model's image_size is {image_size}")
    crop_size = settings.get("crop_size", 224)
    if settings.get("do_center_crop", True) and crop_size != image_size and crop_size not in square_sizes:
        raise NerpError(f"its image processor's crop_size is {crop_size}, but the model's image_size is {image_size}")

    do_normalize = settings.get("do_normalize", True)
    return {
        "mean": _broadcast_to_channels(settings.get("image_mean", Preprocess.mean) if do_normalize else 0),
        "std": _broadcast_to_channels(settings.get("image_std", Preprocess.std) if do_normalize else 1),
        "interpolation": Image.Resampling(settings.get("resample", Image.Resampling.BICUBIC)).name.lower(),
        "resize_mode": "squash" if is_square or settings.get("use_square_size") else "shortest",
    }


def _broadcast_to_channels(value: Any) -> tuple[float, ...]:
    red, green, blue = [value] * 3 if isinstance(value, int | float) else value
    return float(red), float(green), float(blue)
