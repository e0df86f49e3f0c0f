"""The baselines: open_clip's own modules, used as its README and the tuners' original code use them."""

from dataclasses import dataclass, replace

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from nerp.backbones.dataloader import CORE_COUNT
from nerp.backbones.nn.towers import NO_EDITS, PixelNormalizer, VisionTower

ENCODING_LOOP = "open_clip under autocast, batch 32, a DataLoader worker per core"


def enable_autocast(device, dtype):
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@dataclass
class ImageFiles(Dataset):
    paths: list
    transform: object

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]))


def build_image_transform(preprocess):
    options = {name: value for name, value in vars(preprocess).items() if name != "size"}
    return open_clip.image_transform(preprocess.size[::-1], is_train=False, **options)


def encode_files(model, preprocess, paths, dtype, output_path):
    device = model.logit_scale.device
    transform = build_image_transform(preprocess)
    # Python's default, a fork server, would add each worker's import of torch to the measured time.
    workers = {"num_workers": CORE_COUNT, "multiprocessing_context": "fork"}
    loader = DataLoader(ImageFiles(paths, transform), batch_size=32, pin_memory=device.type == "cuda", **workers)
    with torch.no_grad(), enable_autocast(device, dtype):
        features = [model.encode_image(batch.to(device, non_blocking=True), normalize=True) for batch in loader]
    return write_features(output_path, paths, torch.cat(features))


def write_features(output_path, paths, features):
    embedding = pa.FixedSizeListArray.from_arrays(features.float().cpu().numpy().ravel(), features.shape[1])
    pq.write_table(
        pa.table({"path": paths, "embedding": embedding}), output_path, use_dictionary=False, compression="none"
    )
    return output_path


def read_features(path):
    return np.stack(pq.read_table(path)["embedding"].to_numpy())


def replace_towers(clip, model, preprocess, dtype):
    """Return `clip` with the unoptimized towers of open_clip's `model`, on which nerp's tuners also run."""
    vision = UnprunedVisionTower(model.visual, preprocess, dtype)
    text = PaddedTextTower(model, dtype)
    return replace(clip, vision=vision, text=text, mixed_text=text, dtype=dtype, onnx_towers=None)


@dataclass
class PaddedTextTower:
    """Encodes each prompt separately, padded to the full context length."""

    model: object
    dtype: torch.dtype

    def __call__(self, tokens, edits=NO_EDITS):
        if edits.context is not None and edits.context.ndim == 3:
            return torch.stack([self(tokens, replace(edits, context=context)) for context in edits.context])
        model = self.model
        rows = torch.arange(len(tokens), device=tokens.device)
        with enable_autocast(tokens.device, self.dtype):
            x = model.token_embedding(tokens)
            if edits.context is not None:
                x = x.index_put((rows[:, None], edits.context_positions), edits.context)
            x = (x + model.positional_embedding).to(model.text_projection.dtype)
            for index, block in enumerate(model.transformer.resblocks):
                x = block(_apply_edits(x, edits, index)[:, : tokens.shape[1]], attn_mask=model.attn_mask)
            end_positions = tokens.argmax(dim=1) + edits.inserted_token_count
            return (model.ln_final(x)[rows, end_positions] @ model.text_projection).float()


class UnprunedVisionTower(VisionTower):
    """Runs every token through every block, and a full second pass for the frozen features."""

    def __init__(self, visual, preprocess, dtype):
        self.visual = visual
        self.normalize = PixelNormalizer(preprocess, visual.proj.device)
        self.dtype = dtype

    def __call__(self, pixels, edits=NO_EDITS):
        visual = self.visual
        with enable_autocast(pixels.device, self.dtype):
            x = visual.conv1(self.normalize(pixels).to(visual.proj.dtype).permute(0, 3, 1, 2)).flatten(2).mT
            x = torch.cat([visual.class_embedding.to(x).expand(len(x), 1, -1), x], dim=1)
            x = x + visual.positional_embedding.to(x)
            if edits.context is not None:
                x = _insert_after_first(x, edits.context, replaced_count=0)
            x = visual.ln_pre(x)
            for index, block in enumerate(visual.transformer.resblocks):
                x = block(_apply_edits(x, edits, index))
            x = visual.ln_post(x)
            features = [x[:, 0] @ visual.proj]
            if edits.inserted_projection is not None:
                features.append(x[:, 1 : 1 + edits.inserted_token_count].mean(dim=1) @ edits.inserted_projection)
        return torch.cat([F.normalize(feature.float(), dim=-1) for feature in features], dim=-1)

    def encode_tuned_and_frozen(self, pixels, edits):
        with torch.no_grad():
            frozen = self(pixels)
        return self(pixels, edits), frozen


def _apply_edits(x, edits, block):
    if block in edits.insert:
        return _insert_after_first(x, edits.insert[block], replaced_count=0)
    if block in edits.overwrite:
        return _insert_after_first(x, edits.overwrite[block], replaced_count=edits.overwrite[block].shape[-2])
    return x


def _insert_after_first(x, tokens, replaced_count):
    return torch.cat([x[:, :1], tokens.to(x).expand(len(x), -1, -1), x[:, 1 + replaced_count :]], dim=1)
