"""Extract the features of a classifier's inputs in chunks, through a workspace's feature cache if there is one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nerp.backbones.devices.selection import get_device_type
from nerp.backbones.onnx.engine import Engine
from nerp.backbones.spec import Backbone
from nerp.classifier.inputs import EncodedImage, ImageInput
from nerp.classifier.model_loader import restore_model
from nerp.classifier.serialization import BackboneReference, SavedModel
from nerp.config.options import EncoderOptions
from nerp.data.dataset import Split
from nerp.features import Features
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.recipe import Templates
from nerp.pipeline import feature_cache
from nerp.pipeline.context import RunContext
from nerp.pipeline.encoders import FeatureEncoders
from nerp.store.workspace import Workspace
from nerp.utils.unreadable import UnreadableByIndex, stack_rows

FILES_PER_CHUNK = {"cpu": 128, "cuda": 32_768}  # a GPU's decoding processes restart for each chunk
IN_MEMORY_PER_CHUNK = {"cpu": 32, "cuda": 256}
CACHED_PER_CHUNK = 32_768
MIN_FILES_TO_CACHE = 16  # otherwise a service that predicts single images would write a shard for each


@dataclass(frozen=True)
class Chunk:
    inputs: Sequence[ImageInput]
    features: Features  # of the readable inputs
    errors: UnreadableByIndex


class FeatureExtractor:
    def __init__(
        self, saved: SavedModel, options: EncoderOptions, weights: BackboneReference, *, low_latency: bool = False
    ) -> None:
        """Locate and verify the `weights` of `saved`.

        With `low_latency`, an image tower that is already converted for ONNX Runtime replaces the weights, which saves
        hashing them and importing torch.
        """
        self._saved = saved
        self._weights = weights
        self._temporary_workspace = None
        if not (Workspace.exists(options.workspace) and os.access(options.workspace, os.W_OK)):
            self._temporary_workspace = TemporaryDirectory(prefix="nerp-")  # it is deleted with this object
            options = options.model_copy(update={"workspace": Path(self._temporary_workspace.name)})
        # The model directory contains the class features, but CoCoOp recomputes them for each image.
        load_text_tower = saved.card.tuner == "cocoop"
        self.context = RunContext(
            options, "classifier", lock_gpus=False, load_text_tower=load_text_tower, show_progress=False
        )
        self.workspace = self.context.workspace

        self._engine = None
        if low_latency:
            self._engine = Engine.load_cached(saved.card.image_tower, self.context.precision, prepack=False)
        self.untuned_backbone: Backbone | None = None
        """The backbone whose features from `nerp encode` can replace images, if there is one."""
        if self._engine is None and not self.model.changes_image_tower:
            self.untuned_backbone = self.model.backbone

    @cached_property
    def model(self) -> TunedModel:
        return restore_model(self._saved, self._weights, self.workspace)

    @cached_property
    def _encoders(self) -> FeatureEncoders:
        card = self._saved.card
        templates = Templates(card.templates, card.templates)
        zero_shot = self._saved.head.zero_shot is not None
        return FeatureEncoders.from_model(self.model, card.names, templates, zero_shot=zero_shot)

    def iter_chunks(self, inputs: Iterable[ImageInput]) -> Iterator[Chunk]:
        """Yield the features of `inputs` in order. All the inputs of a chunk are of one type."""
        device_type = get_device_type(self.context.device)
        for input_type, group in groupby(inputs, _get_input_type):
            is_in_memory = input_type is None
            min_size = IN_MEMORY_PER_CHUNK[device_type] if is_in_memory else FILES_PER_CHUNK[device_type]
            size = min_size
            while chunk := list(islice(group, size)):
                previous_work = self.context.work_counts.total()
                yield Chunk(chunk, *self._extract_features(chunk))
                # Small chunks keep the latency low, but cached features are read fastest in large ones.
                was_cached = not is_in_memory and self.context.work_counts.total() == previous_work
                size = min(4 * size, CACHED_PER_CHUNK) if was_cached else min_size

    def _extract_features(self, inputs: Sequence[Any]) -> tuple[Features, UnreadableByIndex]:
        context = self.context
        if isinstance(inputs[0], EncodedImage):
            vectors = np.array([image.vector for image in inputs])
            return feature_cache.build_features(context, self._encoders, vectors, vectors, None), {}
        if self._engine:
            vectors, errors = stack_rows(self._engine.encode_images(inputs))
            return Features.from_arrays(vectors, vectors, None, None, ""), errors
        if isinstance(inputs[0], str) and self._temporary_workspace is None:
            images = feature_cache.hash_images(context, Split.from_items((path, 0) for path in inputs))
            store = context.get_store(self._encoders.tuned.make_key(context.precision))
            if len(images) >= MIN_FILES_TO_CACHE or not store.find_missing(images.digests.tolist()):
                return feature_cache.extract_file_features(context, self._encoders, images)
        return feature_cache.extract_features(context, self._encoders, inputs, digests=None)


def _get_input_type(image: ImageInput) -> type | None:
    """Return the type of a path or a stored feature, and None for an image in memory."""
    return type(image) if isinstance(image, str | EncodedImage) else None
