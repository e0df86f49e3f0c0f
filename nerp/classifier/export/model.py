"""Write a classifier's image towers and its corrector as one ONNX model."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import Tensor

from nerp.backbones.model import DTYPES, load_clip
from nerp.backbones.onnx.conversion import prepare_for_tracing, trace_image_function
from nerp.backbones.spec import Backbone
from nerp.classifier.classifier import Classifier
from nerp.classifier.export.head import append_head
from nerp.config.options import DEFAULT_UNKNOWN_RATE, EncoderOptions
from nerp.errors import NerpError, format_error
from nerp.models.tuned_model import TunedModel
from nerp.utils.files import write_atomically

MAX_WEIGHT_BYTES = 2_000_000_000  # for the towers; the remainder of protobuf's 2 GiB limit is for the head


def export_model(
    model_directory: Path,
    output_path: Path,
    options: EncoderOptions,
    *,
    unknown_rate: float = DEFAULT_UNKNOWN_RATE,
    backbone: str | None = None,
    pretrained: str | None = None,
) -> None:
    """Write the model in `model_directory` to `output_path`, in fp32 unless `options.precision` is int8.

    `unknown_rate`, `backbone` and `pretrained` are as in `Classifier.load`.
    """
    precision = options.precision.replace("auto", "fp32")
    if precision not in ("fp32", "int8"):
        raise NerpError(f"--precision must be fp32 or int8 for export, got {precision}.")
    cpu_options = options.model_copy(update={"device": "cpu"})
    classifier = Classifier.from_options(
        model_directory, cpu_options, unknown_rate=unknown_rate, backbone=backbone, pretrained=pretrained
    )
    saved = classifier.saved
    model = classifier.extractor.model
    if saved.card.tuner == "cocoop":
        raise NerpError("A cocoop model cannot be exported, since it runs the text tower for every image.")
    needs_frozen_tower = model.changes_image_tower and saved.head.zero_shot is not None
    if needs_frozen_tower and model.backbone.preprocess != model.frozen_backbone.preprocess:
        raise NerpError(f"A {model.method} model cannot be exported if its two backbones preprocess differently.")

    with write_atomically(output_path) as temporary:
        temporary.touch()  # report an unwritable path before the slow tracing
        try:
            exported = _trace_towers(model, precision, with_frozen=needs_frozen_tower)
            append_head(exported.graph, saved, classifier.threshold)
        except torch.onnx.OnnxExporterError as error:
            description = f"{model.backbone.label} with {model.method} and {saved.card.corrector}"
            raise NerpError(f"{description} cannot be exported: {format_error(error.__cause__ or error)}") from error
        exported.metadata_props.add(key="labels", value=json.dumps(classifier.labels))
        temporary.write_bytes(exported.SerializeToString())


@torch.no_grad()
def _trace_towers(model: TunedModel, precision: str, *, with_frozen: bool) -> onnx.ModelProto:
    """Trace uint8 pixels to the tuned features of `model`, and also to its frozen features if `with_frozen`."""
    tower = _load_tower(model.backbone, precision)
    towers = {"tuned": partial(tower, edits=model.tuner.build_vision_edits()) if model.tuner else tower}
    if with_frozen and model.frozen_backbone == model.backbone:
        towers["frozen"] = tower  # both passes use the same initializers
    elif with_frozen:
        towers["frozen"] = _load_tower(model.frozen_backbone, precision)

    def encode_pixels(pixels: Tensor) -> list[Tensor]:
        return [encode(pixels) for encode in towers.values()]

    program = trace_image_function(encode_pixels, model.backbone.preprocess, torch.uint8, list(towers))
    weights = (value.const_value for value in program.model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_WEIGHT_BYTES:
        raise NerpError(f"{model.backbone.label} exceeds the 2 GB limit of an ONNX file; try --precision int8.")
    return program.model_proto


def _load_tower(backbone: Backbone, precision: str) -> Callable[..., Tensor]:
    tower = load_clip(backbone, torch.device("cpu"), DTYPES[precision], text=False).create_vision_tower()
    prepare_for_tracing(tower, precision, backbone.preprocess)
    return tower
