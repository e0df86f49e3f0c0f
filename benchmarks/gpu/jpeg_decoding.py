"""An experiment: JPEG decoding and resizing on the GPU with nvImageCodec, against nerp's decoding processes.

It can replace them only if each file gives the same features, or is rejected by both.
"""

import numpy as np
import torch
import torch.nn.functional as F
from nvidia import nvimgcodec

from benchmarks.speed import synthetic
from benchmarks.speed.gpu import IMAGE_SIZE
from benchmarks.speed.harness import Result, check_cosine, time_interleaved
from benchmarks.speed.models import load_pipeline
from nerp.backbones.dataloader import CUDA_BATCH_SIZE, encode_batches
from nerp.images.decode import compute_resize_and_crop
from nerp.utils.arrays import split_into_batches

IMAGE_COUNT = 8192
CPU_ONLY_DEVICE_ID = -99999  # NVIMGCODEC_DEVICE_CPU_ONLY


def compare_decoders(config):
    pipeline = load_pipeline(config)
    clip = pipeline.clip
    preprocess = pipeline.backbone.preprocess
    paths = [config.scratch_directory / f"{index}.jpg" for index in range(config.count or IMAGE_COUNT)]
    synthetic.write_jpegs(paths, IMAGE_SIZE)
    decoder = _create_decoder(clip.device)

    def encode_with_pillow():
        batches = encode_batches(clip.vision, [(str(path), None) for path in paths], preprocess, clip.device)
        return torch.cat([features for features, _ in batches])

    def encode_with_nvimgcodec():
        features = []
        for batch in split_into_batches(paths, CUDA_BATCH_SIZE):
            images = decoder.decode([path.read_bytes() for path in batch])
            pixels = [_resize_and_crop(_to_tensor(image, clip.device), preprocess.size) for image in images]
            features.append(clip.vision(torch.stack(pixels)).cpu())  # synchronizes before the decoder frees `images`
        return torch.cat(features)

    baseline, timing = time_interleaved(encode_with_pillow, encode_with_nvimgcodec)
    check = check_cosine(timing.output, baseline.output, 0.999, "minimum cosine to Pillow's")
    workload = f"{len(paths):,} JPEGs to features with nvImageCodec {nvimgcodec.__version__}"
    yield Result(workload, "nerp's decoding with Pillow", baseline.seconds, timing.seconds, 2, check, len(paths))
    content = paths[0].read_bytes()
    is_rejected = decoder.decode(content[: len(content) // 2]) is None
    yield f"nvImageCodec {'rejects' if is_rejected else 'accepts'} a truncated file, which Pillow rejects"


def _create_decoder(device):
    if device.type == "cuda":
        return nvimgcodec.Decoder()
    return nvimgcodec.Decoder(device_id=CPU_ONLY_DEVICE_ID, backends=[nvimgcodec.BackendKind.CPU_ONLY])


def _to_tensor(image, device):
    return torch.as_tensor(image, device=device) if device.type == "cuda" else torch.from_numpy(np.array(image))


def _resize_and_crop(pixels, size):
    (width, height), (left, top) = compute_resize_and_crop((pixels.shape[1], pixels.shape[0]), size)
    resized = F.interpolate(pixels.permute(2, 0, 1)[None].float(), (height, width), mode="bicubic", antialias=True)
    return resized[0, :, top : top + size[1], left : left + size[0]].permute(1, 2, 0).clamp(0, 255)
