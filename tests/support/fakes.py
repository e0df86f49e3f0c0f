"""A tiny random CLIP, and miniature datasets in every layout."""

import json
import zlib

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from nerp.data.catalog import CATALOG

TINY_CONFIG = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 12, "width": 48, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 12},
}
CLASSES = ("ant", "bee", "cat", "dog", "eel", "fox")


def save_random_clip(directory, config=TINY_CONFIG, seed=0):
    """Save a CLIP with random weights, and return its name for --backbone."""
    directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    model = open_clip.CLIP(**config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # otherwise a ResNet's features differ only by rounding
            module.running_var.fill_(0.1)
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{directory}"


def save_random_siglip(directory):
    """Save a tiny model of SigLIP's design: a timm image tower, bidirectional text attention, a logit bias, no crop."""
    vision = {
        "image_size": 32,
        "timm_model_name": "vit_base_patch16_siglip_224",
        "timm_pool": "map",
        "timm_proj": "none",
    }
    vision["timm_model_kwargs"] = {"img_size": 32, "embed_dim": 16, "depth": 2, "num_heads": 2}
    text = TINY_CONFIG["text_cfg"] | {"layers": 2, "context_length": 16, "no_causal_mask": True, "pool_type": "last"}
    text |= {"vocab_size": 300, "hf_tokenizer_name": "tiny/SigLIP2", "tokenizer_kwargs": {"clean": "canonicalize"}}
    config = {"embed_dim": 16, "init_logit_bias": -10, "vision_cfg": vision, "text_cfg": text}
    directory.mkdir(parents=True)
    _save_tokenizer(directory, text["vocab_size"])
    torch.manual_seed(0)
    save_file(open_clip.CustomTextCLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    preprocess = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    settings = {"model_cfg": config | {"custom_text": True}, "preprocess_cfg": preprocess}
    (directory / "open_clip_config.json").write_text(json.dumps(settings))
    return f"local-dir:{directory}"


def _save_tokenizer(directory, size):
    """Save a byte-level tokenizer that appends an end token, as SigLIP's does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<eos>", "<pad>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator([f"a photo of a {name}" for name in CLASSES], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 0)])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "pad_token": "<pad>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def save_fixed_clip(directory):
    """Save the tiny CLIP of `tests/samples`, whose weights do not depend on the version of torch or open_clip."""
    name = save_random_clip(directory)
    weights = {}
    for key, tensor in open_clip.CLIP(**TINY_CONFIG).state_dict().items():
        values = np.random.RandomState(zlib.crc32(key.encode())).randint(-64, 65, tensor.shape) / 256
        weights[key] = torch.tensor(
            values + (key.endswith("weight") and "ln_" in key) + 4.5 * (key == "logit_scale")
        ).float()
    save_file(weights, directory / "open_clip_model.safetensors")
    return name


def draw_image(path, label=0, size=(40, 36)):
    """Save noise around a colour that depends on `label`. The last three parts of `path` seed the noise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = np.random.default_rng(label).integers(40, 215, 3)
    noise = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode())).normal(0, 30, (*size[::-1], 3))
    Image.fromarray((colour + noise).clip(0, 255).astype(np.uint8)).save(path)
    return path


def create_class_directories(parent, names, count, suffix="png"):
    for label, name in enumerate(names):
        for index in range(count):
            draw_image(parent / name / f"{parent.name}{index}.{suffix}", label)


def create_directory_dataset(directory, classes=CLASSES, train=6, test=4):
    create_class_directories(directory / "train", classes, train)
    create_class_directories(directory / "test", classes, test)
    return directory


def create_standard_dataset(root, name, classes=CLASSES, counts=(4, 2, 3)):
    """Create the dataset `name` with `counts` training, validation and test images per class."""
    layout = CATALOG[name]
    directory = root / layout.directory
    images, index = directory / layout.images[0], directory / layout.index
    images.mkdir(parents=True)
    counts = dict(zip(("train", "val", "test"), counts, strict=True))
    rows = {
        split: [
            (f"{name}_{split}_{label}_{n}", label, class_name)
            for label, class_name in enumerate(classes)
            for n in range(count)
        ]
        for split, count in counts.items()
    }
    ids = [f"n{label:08}" for label in range(len(classes))]

    if layout.reader in ("split_file", "aircraft"):
        for stem, label, _ in (row for split in rows.values() for row in split):
            draw_image(images / f"{stem}.jpg", label)
    if layout.reader == "split_file":
        index.write_text(json.dumps({split: [[f"{a}.jpg", b, c] for a, b, c in rows[split]] for split in rows}))
    elif layout.reader == "aircraft":
        index.write_text("\n".join(classes) + "\n")
        for split, split_rows in rows.items():
            (directory / f"images_variant_{split}.txt").write_text("".join(f"{a} {c}\n" for a, _, c in split_rows))
    else:
        index.write_text(
            "".join(f"{wordnet_id} {class_name}\n" for wordnet_id, class_name in zip(ids, classes, strict=True))
        )
    if layout.reader == "wordnet_splits":
        create_class_directories(images / "train", ids, counts["train"] + counts["val"], "JPEG")
        create_class_directories(images / "val", ids, counts["test"], "JPEG")
    elif layout.reader == "numbered":
        create_class_directories(images, [str(label) for label in range(len(classes))], counts["test"], "jpeg")
    elif layout.reader == "wordnet":
        create_class_directories(images, ids if name == "imagenet_sketch" else ids[::2], counts["test"], "jpg")
        (images / "README.txt").write_text("Not a class.")
    return directory
