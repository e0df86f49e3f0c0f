"""Baselines that run open_clip's image tower, exported unmodified, in ONNX Runtime and in OpenVINO."""

import logging
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from PIL import Image

from benchmarks.speed import baselines
from benchmarks.speed.harness import time_call
from nerp.backbones.dataloader import CORE_COUNT
from nerp.backbones.onnx.engine import import_onnx_runtime
from nerp.utils.arrays import split_into_batches

# Pairs of a number of concurrent calls and a batch size.
PARALLELISM_SETTINGS = ((CORE_COUNT, 1), (CORE_COUNT, 2), (CORE_COUNT, 4), (1, 8))
TRIAL_IMAGE_COUNT = 8 * CORE_COUNT


@dataclass
class BaselineEngine:
    name: str
    run_inference: object
    stream_count: int
    batch_size: int
    transform: object

    def __str__(self):
        return f"{self.name}, {self.stream_count} streams of batch {self.batch_size}"

    def encode_files(self, paths, output_path):
        def encode_batch(batch_paths):
            images = np.stack([self.transform(Image.open(path)) for path in batch_paths])
            return self.run_inference(np.resize(images, (self.batch_size, *images.shape[1:])))[: len(batch_paths)]

        with ThreadPoolExecutor(self.stream_count) as pool:
            features = np.concatenate(list(pool.map(encode_batch, split_into_batches(paths, self.batch_size))))
        return baselines.write_features(output_path, paths, torch.from_numpy(features))


def select_fastest_engines(model, preprocess, precision, paths, scratch_directory):
    """Return ONNX Runtime, always in fp32, and OpenVINO, each with the settings that encode some `paths` fastest."""
    onnx_path = export_image_tower(model, preprocess, scratch_directory / "tower.onnx")
    transform = baselines.build_image_transform(preprocess)
    output_path = scratch_directory / "trial.parquet"

    def measure_seconds(engine):
        engine.encode_files(paths[: engine.stream_count * engine.batch_size], output_path)
        return time_call(lambda: engine.encode_files(paths[:TRIAL_IMAGE_COUNT], output_path)).seconds

    return [
        min((BaselineEngine(*variant, transform) for variant in variants), key=measure_seconds)
        for variants in (iter_onnx_runtime_variants(onnx_path), iter_openvino_variants(onnx_path, precision))
    ]


def export_image_tower(model, preprocess, onnx_path):
    class Tower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.visual = model.visual

        def forward(self, images):
            return torch.nn.functional.normalize(self.visual(images), dim=-1)

    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    example = (torch.zeros(2, 3, *preprocess.size[::-1]),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Tower().eval(), example, onnx_path, dynamic_shapes=({0: "batch"},), verbose=False)
    return onnx_path


def iter_onnx_runtime_variants(onnx_path):
    onnxruntime = import_onnx_runtime()
    for (stream_count, batch_size), disabled in product(PARALLELISM_SETTINGS, ([], ["SkipLayerNormFusion"])):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORE_COUNT // stream_count
        options.add_free_dimension_override_by_name("batch", batch_size)
        session = onnxruntime.InferenceSession(onnx_path, options, disabled_optimizers=disabled)
        name = " without ".join([f"ONNX Runtime {onnxruntime.__version__}", *disabled])
        yield name, lambda images, session=session: session.run(None, {"images": images})[0], stream_count, batch_size


def iter_openvino_variants(onnx_path, precision):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    core = openvino.Core()
    hint = {"fp32": "f32", "bf16": "bf16"}[precision]
    for stream_count, batch_size in PARALLELISM_SETTINGS:
        model = core.read_model(onnx_path)
        model.reshape([batch_size, *model.input().partial_shape[1:].to_shape()])
        config = {"NUM_STREAMS": stream_count, "INFERENCE_NUM_THREADS": CORE_COUNT, "INFERENCE_PRECISION_HINT": hint}
        compiled = core.compile_model(model, "CPU", {name: str(value) for name, value in config.items()})

        def run_inference(images, compiled=compiled):
            request = compiled.create_infer_request()
            request.start_async([images], share_inputs=True)
            request.wait()
            return request.get_output_tensor().data.copy()

        yield (
            f"OpenVINO {openvino.__version__.partition('-')[0]} in {precision}",
            run_inference,
            stream_count,
            batch_size,
        )
