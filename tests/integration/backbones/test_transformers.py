"""A local transformers `CLIPModel` as a backbone and as a checkpoint."""

import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from nerp.backbones.loading import transformers_config
from nerp.backbones.loading.pretrained_tags import compute_checksum
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.loading.transformers_weights import convert_state_dict
from nerp.backbones.model import load_clip
from nerp.backbones.spec import describe_architecture
from nerp.errors import NerpError
from nerp.images.decode import decode_image
from nerp.models.tuners.checkpoints import read_checkpoint
from support import fakes
from support.backbones import (
    CPU,
    PROCESSOR_SIZES,
    assert_matches_transformers,
    create_transformers_clip,
    resolve_finetuned,
)


@pytest.fixture
def model():
    """Return a `CLIPModel` that is saved in the directory `clip`."""
    model = create_transformers_clip()
    model.save_pretrained("clip")
    return model


def update_json(path, **updates):
    """Merge `updates` into the JSON file `path`, one level deep, creating the file if necessary."""
    content = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    for key, value in updates.items():
        content[key] = content.get(key, {}) | value if isinstance(value, dict) else value
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize("overrides", [{"hidden_act": "quick_gelu"}, {"hidden_act": "gelu"}, {"layer_norm_eps": 0.01}])
def test_features_match_transformers(workspace, overrides):
    model = create_transformers_clip(**overrides)
    model.save_pretrained("clip")
    backbone = resolve_backbone(workspace, "./clip", "openai")
    assert backbone.shape is not None
    assert_matches_transformers(backbone, model)


def test_equivalent_paths_resolve_to_same_backbone(workspace, model, tmp_path):
    names = ("clip", "./clip", "clip/", "local-dir:./clip", str(tmp_path / "clip"))
    backbones = [resolve_backbone(workspace, name, "openai") for name in names]
    assert {backbone.name for backbone in backbones} == {f"local-dir:{tmp_path}/clip"}
    assert len({backbone.key for backbone in backbones}) == 1


@pytest.mark.parametrize("weight_format", ["bin", "float16", "bfloat16", "shards"])
def test_weight_format_loads(workspace, weight_format):
    model = create_transformers_clip()
    if weight_format == "bin":
        model.config.save_pretrained("clip")
        buffers = {f"{tower}_model.embeddings.position_ids": torch.arange(77)[None] for tower in ("text", "vision")}
        torch.save(model.state_dict() | buffers, "clip/pytorch_model.bin")
    elif weight_format == "shards":
        model.save_pretrained("clip", max_shard_size="20KB")
    else:
        model.to(getattr(torch, weight_format)).save_pretrained("clip")
    backbone = resolve_backbone(workspace, "clip", "openai")
    assert_matches_transformers(backbone, model.float())
    assert resolve_finetuned(workspace, "clip").key == backbone.key


def test_sharded_model_depends_on_last_shard(workspace):
    create_transformers_clip().save_pretrained("clip", max_shard_size="20KB")
    original_key = resolve_backbone(workspace, "clip", "").key
    shard_path = max(Path("clip").glob("*.safetensors"))
    save_file({name: tensor + 1 for name, tensor in load_file(shard_path).items()}, shard_path)
    assert resolve_backbone(workspace, "clip", "").key != original_key
    with pytest.raises(NerpError, match="one shard"):
        resolve_finetuned(workspace, str(shard_path))
    shard_path.unlink()
    with pytest.raises(NerpError, match=shard_path.name):
        resolve_backbone(workspace, "clip", "")


def test_config_defaults_match_transformers():
    expected_defaults = transformers.CLIPConfig().to_dict()
    for tower, defaults in transformers_config.TOWER_DEFAULTS.items():
        assert defaults.items() <= expected_defaults[f"{tower}_config"].items()
    update_json("config.json", model_type="clip", text_config={"eos_token_id": 2}, text_config_dict=None)
    config = transformers_config.convert_config(Path(), "")["model_cfg"]
    assert describe_architecture(config) == describe_architecture(open_clip.get_model_config("ViT-B-32-quickgelu"))


def test_legacy_config_dict_takes_precedence():
    update_json(
        "config.json", model_type="clip", vision_config={"num_hidden_layers": 2}, vision_config_dict={"patch_size": 16}
    )
    config = transformers_config.convert_config(Path(), "")["model_cfg"]["vision_cfg"]
    expected = transformers.CLIPConfig.from_pretrained(".").vision_config
    assert (config["layers"], config["patch_size"]) == (expected.num_hidden_layers, expected.patch_size)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        PROCESSOR_SIZES,
        PROCESSOR_SIZES | {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5, "resample": 2},
        {"size": {"height": 32, "width": 32}, "do_center_crop": False, "do_normalize": False},
    ],
)
def test_preprocessing_matches_transformers(workspace, model, settings, is_nested):
    processor = transformers.CLIPImageProcessorPil(**settings)
    if is_nested:
        update_json("clip/processor_config.json", image_processor=json.loads(processor.to_json_string()))
    else:
        update_json("clip/preprocessor_config.json", **settings)
    image = Image.open(fakes.draw_image(Path("image.png"), size=(96, 64)))
    preprocess = resolve_backbone(workspace, "clip", "").preprocess
    pixel_values = (decode_image(image, preprocess) / 255 - preprocess.mean) / preprocess.std
    np.testing.assert_allclose(pixel_values, processor(image)["pixel_values"][0].transpose(1, 2, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("file_stem", "updates", "message"),
    [
        ("config", {"model_type": "siglip"}, "model_type is 'siglip'"),
        ("config", {"model_type": "clip_vision_model"}, "model_type is 'clip_vision_model'"),
        ("config", {"auto_map": {"AutoModel": "custom.Model"}}, "custom model code"),
        ("config", {"text_config": {"vocab_size": 49409}}, "vocab_size is 49409"),
        ("config", {"text_config": {"eos_token_id": 1}}, "eos_token_id is 1"),
        ("config", {"text_config": {"hidden_act": "gelu_new"}}, "hidden_act is 'gelu_new'"),
        ("config", {"text_config": {"hidden_act": "gelu"}}, "towers differ"),
        ("config", {"vision_config": {"num_channels": 13}}, "num_channels is 13"),
        ("config", {"vision_config": {"hidden_size": "wide"}}, "malformed"),
        ("adapter_config", {"peft_type": "LORA"}, "LoRA"),
        ("tokenizer_config", {"tokenizer_class": "BertTokenizer"}, "BertTokenizer"),
        ("vocab", {"a</w>": 5}, "vocabulary is not CLIP's"),
        ("tokenizer", {"model": {"vocab": {"a</w>": 5}}}, "vocabulary is not CLIP's"),
        ("preprocessor_config", PROCESSOR_SIZES | {"size": 36}, "size is 36"),
        ("preprocessor_config", PROCESSOR_SIZES | {"crop_size": 28}, "crop_size is 28"),
        ("preprocessor_config", PROCESSOR_SIZES | {"do_rescale": False}, "do_rescale"),
        ("preprocessor_config", PROCESSOR_SIZES | {"rescale_factor": 0.5}, "rescale_factor"),
    ],
)
def test_unsupported_config_is_rejected(workspace, model, file_stem, updates, message):
    update_json(f"clip/{file_stem}.json", **updates)
    with pytest.raises(NerpError, match=message):
        resolve_backbone(workspace, "clip", "openai")
    with pytest.raises(NerpError, match=message):
        read_checkpoint("clip", dataset="", seed=0)


def test_standard_clip_tokenizer_is_accepted(workspace, model):
    expected_key = resolve_backbone(workspace, "clip", "").key
    token_ids = open_clip.SimpleTokenizer().encoder
    vocabulary = {token: token_id for token, token_id in token_ids.items() if token_id < 49406}
    vocabulary |= {"<|startoftext|>": 49406, "<|endoftext|>": 49407}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    transformers.CLIPProcessor(transformers.CLIPImageProcessor(**PROCESSOR_SIZES), tokenizer).save_pretrained("clip")
    assert resolve_backbone(workspace, "clip", "").key == expected_key


@pytest.mark.parametrize(
    ("removed_substring", "added_key", "message"),
    [
        ("text_", None, "only the vision_model"),
        ("k_proj", None, "missing the tensor .*k_proj"),
        ("post_layernorm", None, "Missing .*ln_post"),
        (None, "classifier.weight", "Unexpected .*classifier.weight"),
        (None, "base_model.model.text_model.encoder.layers.0.self_attn.q_proj.lora_A.weight", "LoRA"),
    ],
)
def test_missing_or_unexpected_keys_are_rejected(workspace, model, removed_substring, added_key, message):
    state_dict = model.state_dict()
    if removed_substring:
        state_dict = {key: tensor for key, tensor in state_dict.items() if removed_substring not in key}
    if added_key:
        state_dict[added_key] = torch.zeros(1)
    save_file(state_dict, "tuned.safetensors")
    with pytest.raises(NerpError, match=message):
        load_clip(resolve_finetuned(workspace, "tuned.safetensors"), CPU, torch.float32)


def test_checkpoint_accepts_directory_or_file(workspace, model):
    tuned_model = create_transformers_clip(seed=1)
    tuned_model.save_pretrained("out/dtd/2")
    torch.save({f"_orig_mod.{name}": tensor for name, tensor in tuned_model.state_dict().items()}, "compiled.pt")
    for pattern in ("out/{dataset}/{seed}", "local-dir:out/dtd/2", "out/dtd/2/model.safetensors", "compiled.pt"):
        assert_matches_transformers(resolve_finetuned(workspace, pattern), tuned_model)


def test_checksum_is_independent_of_layout(model):
    torch.save(convert_state_dict(Path("clip"), model.state_dict()), "converted.pt")
    assert compute_checksum(Path("converted.pt")) == compute_checksum(Path("clip/model.safetensors"))


def test_checkpoint_overrides_preprocessing(workspace, model):
    model.save_pretrained("tuned")
    update_json("tuned/preprocessor_config.json", **PROCESSOR_SIZES, image_mean=0.5)
    assert resolve_finetuned(workspace, "tuned").preprocess.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden_act": "gelu"}, "activation .* is gelu, but .* is quick_gelu"),
        ({"num_attention_heads": 1}, "vision head count .* is 1, but .* is 4"),
        ({"layer_norm_eps": 1e-6}, "epsilon"),
        ({"num_hidden_layers": 1}, "vision depth"),
    ],
)
def test_architecture_mismatch_is_rejected(workspace, model, overrides, message):
    create_transformers_clip(**overrides).save_pretrained("tuned")
    for pattern in ("tuned", "tuned/model.safetensors"):
        with pytest.raises(NerpError, match=message):
            resolve_finetuned(workspace, pattern)
    with pytest.raises(NerpError, match=message):
        resolve_backbone(workspace, "clip", "tuned/model.safetensors")


def test_open_clip_backbone_loads_transformers_weights(workspace, model, monkeypatch):
    vision_config = {"image_size": 32, "layers": 3, "width": 44, "head_width": 11, "patch_size": 8, "mlp_ratio": 1.37}
    text_config = {"width": 32, "heads": 2, "layers": 2, "mlp_ratio": 2.5}
    config = {"embed_dim": 16, "quick_gelu": True, "vision_cfg": vision_config, "text_cfg": text_config}
    monkeypatch.setattr(open_clip, "get_model_config", {"tiny": config}.get)
    assert_matches_transformers(resolve_backbone(workspace, "tiny", "clip/model.safetensors"), model)
    backbone_name = fakes.save_random_clip(Path("open"), config)
    assert_matches_transformers(resolve_finetuned(workspace, "clip", backbone_name), model)
