"""Instantiate a backbone's open_clip model and tokenizer.

open_clip is imported inside the functions: the import is slow, and a fully cached run never needs it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nerp.backbones.loading import hub
from nerp.backbones.loading.state_dict import is_safetensors, read_state_dict, strip_wrapper_prefixes
from nerp.backbones.loading.transformers_weights import convert_state_dict, is_transformers_state_dict
from nerp.backbones.log_levels import suppress_log_warnings
from nerp.backbones.spec import Backbone

BIG_VISION_SUFFIXES = (".npz", ".npy")
# open_clip has no public way to build only an image tower.
MINIMAL_TEXT_CONFIG = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}
TOKEN_EMBEDDING_KEY = "text.token_embedding.weight"


def create_tokenizer(backbone: Backbone) -> Callable[..., Tensor]:
    import open_clip

    from nerp.backbones.siglip_tokenizer import SiglipTokenizer

    text_config = backbone.config.get("text_cfg", {})
    if backbone.shape is not None:
        return open_clip.SimpleTokenizer(context_length=open_clip.CLIPTextCfg(**text_config).context_length)
    if "SigLIP" in text_config.get("hf_tokenizer_name", ""):
        return SiglipTokenizer(backbone)
    hub.configure_client()
    return open_clip.get_tokenizer(backbone.name)


def load_open_clip_model(backbone: Backbone, *, text: bool) -> Any:
    """Return the model of `backbone` on the CPU. If `text` is false, omit the text tower where possible."""
    with _SkipRandomInit():
        model = _create_model(backbone) if text else _create_vision_only_model(backbone)
    _load_weights(model, Path(backbone.weights))
    return model


def _create_model(backbone: Backbone) -> Any:
    """Return the model of `backbone` with uninitialized weights."""
    import open_clip

    if backbone.shape is not None:  # from the configuration, since open_clip cannot read a transformers model by name
        return open_clip.CLIP(**backbone.config)
    quick_gelu = backbone.config.get("quick_gelu", False)
    hub.configure_client()
    with suppress_log_warnings("open_clip"):  # it warns that the weights are not loaded yet
        return open_clip.create_model(
            backbone.name, load_weights=False, pretrained_text=False, force_quick_gelu=quick_gelu
        )


def _create_vision_only_model(backbone: Backbone) -> Any:
    """Return a model of `backbone` that ignores text weights on loading, so they stay in the memory-mapped file."""
    import open_clip

    family = open_clip.traits_from_config(backbone.config).family
    if family is not open_clip.ModelFamily.CLIP or backbone.weights.endswith(BIG_VISION_SUFFIXES):
        return _create_model(backbone)  # open_clip needs both towers for captioning models and for big_vision files
    config = {name: value for name, value in backbone.config.items() if name != "custom_text"}
    config["vision_cfg"] = config["vision_cfg"] | {"timm_model_pretrained": False}
    config["text_cfg"] = MINIMAL_TEXT_CONFIG
    model = open_clip.CustomTextCLIP(**config)
    del model.text

    def drop_text_weights(module: Any, state_dict: dict[str, Tensor], *_: Any) -> None:
        for name in list(state_dict):
            if not name.startswith(("visual.", "logit_")):
                del state_dict[name]

    model.register_load_state_dict_pre_hook(drop_text_weights)
    return model


def _load_weights(model: Any, path: Path) -> None:
    import open_clip

    raw_state_dict = {} if path.suffix in BIG_VISION_SUFFIXES else read_state_dict(path)
    state_dict = strip_wrapper_prefixes(raw_state_dict)
    is_compiled = any("_orig_mod." in name for name in raw_state_dict)
    if is_transformers_state_dict(path, state_dict):
        model.load_state_dict(convert_state_dict(path, state_dict))
    elif is_compiled or (path.suffix != ".safetensors" and is_safetensors(path)):
        model.load_state_dict(state_dict)  # open_clip keeps torch.compile's prefix, and detects formats by suffix
    else:  # open_clip converts several older layouts, but only from a file
        open_clip.load_checkpoint(model, str(path), strict=True, weights_only=True)
    _map_token_embedding(model, state_dict)


def _map_token_embedding(model: Any, state_dict: dict[str, Tensor]) -> None:
    """Point the token embedding of `model` at the memory-mapped tensor in `state_dict`.

    SigLIP 2's takes 0.8 GB, and prompts read only a small fraction of its rows.
    """
    parameter = dict(model.named_parameters()).get(TOKEN_EMBEDDING_KEY)
    mapped_tensor = state_dict.get(TOKEN_EMBEDDING_KEY)
    if parameter is None or mapped_tensor is None:
        return
    if parameter.shape == mapped_tensor.shape and parameter.dtype == mapped_tensor.dtype:
        parameter.data = mapped_tensor


class _SkipRandomInit(TorchFunctionMode):
    """Skips the random initialization of weights that the checkpoint overwrites, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init" and func.__name__.endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
