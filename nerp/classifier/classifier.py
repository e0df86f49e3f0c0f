"""Classify images with a fitted model. This needs neither Prefect nor a workspace."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nerp.classifier.feature_extractor import FeatureExtractor
from nerp.classifier.inputs import (
    EncodedImage,
    ImageInput,
    ImageLike,
    get_input_path,
    iter_image_inputs,
    iter_path_inputs,
)
from nerp.classifier.serialization import BackboneReference, SavedModel, check_writable, read_model, write_model
from nerp.config.options import DEFAULT_UNKNOWN_RATE, EncoderOptions, Precision
from nerp.errors import NerpError
from nerp.features import Features
from nerp.store.workspace import Workspace
from nerp.utils.arrays import Floats, Ints

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for an image that was passed in memory."""
    label: str | None = None
    score: float | None = None
    """The probability of `label`, given that the image belongs to one of the classes."""
    original_label: str | None = None
    """The label before correction."""
    margin: float | None = None
    """If the label changed: the uncorrected logit of `original_label` minus that of `label`."""
    prior_gap: float | None = None
    """If the label changed: the model's prior for `original_label` minus that for `label`, in logit units."""
    error: str | None = None
    """The reason why the image is unreadable, in which case it has no label."""
    unknown: bool = False
    """Whether the image appears to belong to none of the classes. It still has the nearest label."""
    unknown_score: float | None = None
    """The out-of-distribution score, as a z-score. None for a model that was fitted on too few images."""
    alternatives: tuple[tuple[str, float], ...] = ()
    """With `top_k`, the next most probable labels and their probabilities."""


class Classifier:
    """A model that `nerp fit` wrote.

    >>> classifier = Classifier.load("birds-model")
    >>> classifier.predict("wren.jpg")[0].label
    """

    def __init__(
        self,
        saved: SavedModel,
        options: EncoderOptions,
        weights: BackboneReference,
        unknown_rate: float,
        low_latency: bool = False,
    ) -> None:
        if not 0 <= unknown_rate < 1:
            raise NerpError(f"unknown_rate must be in [0, 1), got {unknown_rate:g}.")
        self.saved = saved
        self.labels = saved.card.labels
        self.threshold = saved.detector.compute_threshold(unknown_rate) if saved.detector else np.inf
        """The `unknown_score` above which an image is flagged."""
        self._options = options
        self._weights = weights
        self._unknown_rate = unknown_rate
        self._low_latency = low_latency

    @cached_property
    def extractor(self) -> FeatureExtractor:
        """It is created on first use, so that unpickling needs neither the backbone's weights nor the device."""
        return FeatureExtractor(self.saved, self._options, self._weights, low_latency=self._low_latency)

    @property
    def workspace(self) -> Workspace:
        return self.extractor.workspace

    @staticmethod
    def load(
        folder: PathLike,
        *,
        unknown_rate: float = DEFAULT_UNKNOWN_RATE,
        device: str | None = None,
        precision: Precision | Literal["auto"] | None = None,
        workspace: PathLike | None = None,
        config: PathLike | None = None,
        backbone: str | None = None,
        pretrained: str | None = None,
    ) -> "Classifier":
        """Load the model directory `folder`. A setting that is None comes from the environment or `nerp.toml`.

        Args:
            unknown_rate: the fraction of in-distribution images that may be flagged as unknown.
            device: `auto`, `cpu` or `cuda`.
            precision: the precision of the matrix products.
            workspace: a workspace whose cached features are reused, if it exists.
            config: a settings file to read instead of `./nerp.toml`.
            backbone, pretrained: the new location of the backbone or its weights file, if it has moved.
        """
        options = EncoderOptions.load(device=device, precision=precision, workspace=workspace, config=config)
        return Classifier.from_options(
            Path(folder), options, unknown_rate=unknown_rate, backbone=backbone, pretrained=pretrained
        )

    @staticmethod
    def from_options(
        directory: Path,
        options: EncoderOptions,
        *,
        unknown_rate: float = DEFAULT_UNKNOWN_RATE,
        backbone: str | None = None,
        pretrained: str | None = None,
        low_latency: bool = False,
    ) -> "Classifier":
        """Load the model in `directory` as `load` does, with `options` that are already resolved.

        `low_latency` minimizes the start-up time, for a few images. `auto` then means fp32 on the CPU, and an image
        tower that is already converted for ONNX Runtime runs without torch and without the feature cache.
        """
        saved = read_model(directory.expanduser())
        location = {"backbone": backbone, "pretrained": pretrained}
        new_location = {name: value for name, value in location.items() if value}
        weights = saved.card.weights.model_copy(update=new_location)

        # Weights that have moved must be verified, which the converted tower would skip.
        low_latency = low_latency and not new_location and _supports_converted_tower(saved, options)
        if low_latency:
            cpu_precision = "int8" if options.precision == "int8" else "fp32"
            options = options.model_copy(update={"device": "cpu", "precision": cpu_precision})
        classifier = Classifier(saved, options, weights, unknown_rate, low_latency)
        classifier.extractor  # noqa: B018 - reports missing weights before the first prediction
        return classifier

    def save(self, folder: PathLike) -> None:
        """Write the model to the directory `folder`."""
        directory = Path(folder).expanduser()
        check_writable(directory)
        write_model(directory, self.saved)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model. Like a model directory, a pickle only references the backbone."""
        return Classifier, (self.saved, self._options, self._weights, self._unknown_rate, self._low_latency)

    def predict(self, images: ImageLike | Iterable[ImageLike], *, top_k: int = 1) -> list[Prediction]:
        """Return a prediction for each image, in order.

        Args:
            images: files, directories, manifests, files of `nerp encode`, Pillow images, the bytes of image files,
                open files, or arrays of RGB pixels, as integers up to 255 or floats up to 1.
            top_k: the number of labels to return, including the first.
        """
        return list(self.stream(images, top_k=top_k))

    def predict_proba(self, images: ImageLike | Iterable[ImageLike]) -> Floats:
        """Return the probabilities [N, C] of `images`, in the order of `labels`. An unreadable image is an error."""
        probabilities = [np.empty((0, len(self.labels)), np.float32)]
        for chunk in self.extractor.iter_chunks(self._iter_image_inputs(images)):
            if chunk.errors:
                index, error = next(iter(chunk.errors.items()))
                name = get_input_path(chunk.inputs[index]) or f"Image {sum(map(len, probabilities)) + index}"
                raise NerpError(f"{name} cannot be read: {error.reason}.")
            probabilities.append(self.saved.predict_proba(chunk.features))
        return np.concatenate(probabilities)

    def stream(self, images: ImageLike | Iterable[ImageLike], *, top_k: int = 1) -> Iterator[Prediction]:
        """Yield the predictions of `images` in constant memory. Each is independent of the other images."""
        return self.stream_inputs(self._iter_image_inputs(images), top_k=top_k)

    def iter_inputs(self, paths: Iterable[Path]) -> Iterator[str | EncodedImage]:
        """Iterate over the single images in the files and directories `paths`, all of which must exist."""
        return iter_path_inputs(paths, self.workspace.cache, self.extractor.untuned_backbone)

    def stream_inputs(self, inputs: Iterable[ImageInput], *, top_k: int = 1) -> Iterator[Prediction]:
        """Yield the predictions of `inputs`, each of which is a single image."""
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}")
        for chunk in self.extractor.iter_chunks(inputs):
            results = self._classify_features(chunk.features, top_k)
            for index, image in enumerate(chunk.inputs):
                if index in chunk.errors:
                    yield Prediction(get_input_path(image), error=chunk.errors[index].reason)
                else:
                    yield Prediction(get_input_path(image), **next(results))

    def _iter_image_inputs(self, images: ImageLike | Iterable[ImageLike]) -> Iterator[ImageInput]:
        return iter_image_inputs(images, self.workspace.cache, self.extractor.untuned_backbone)

    def _classify_features(self, features: Features, top_k: int) -> Iterator[dict[str, Any]]:
        """Yield the fields of the `Prediction` of each image in `features`, except its path."""
        corrector = self.saved.corrector
        detector = self.saved.detector
        for _, output in self.saved.head.iter_batches(features):
            original_labels = output.logits.argmax(axis=1)
            decision = corrector.predict(output)
            labels = decision.labels
            probabilities = decision.compute_probabilities()
            top_labels = _rank_labels(probabilities, labels, top_k)
            top_scores = np.take_along_axis(probabilities, top_labels, axis=1).tolist()
            margins = output.compute_margins(original_labels, labels)
            prior_gaps = corrector.prior[original_labels] - corrector.prior[labels]
            unknown_scores = detector.compute_scores(output.embeddings).tolist() if detector else [None] * len(labels)
            for row, unknown_score in enumerate(unknown_scores):
                names = [self.labels[label] for label in top_labels[row]]
                scores = top_scores[row]
                is_changed = labels[row] != original_labels[row]
                yield {
                    "label": names[0],
                    "score": scores[0],
                    "original_label": self.labels[original_labels[row]],
                    "margin": float(margins[row]) if is_changed else None,
                    "prior_gap": float(prior_gaps[row]) if is_changed else None,
                    "unknown": unknown_score is not None and unknown_score > self.threshold,
                    "unknown_score": unknown_score,
                    "alternatives": tuple(zip(names[1:], scores[1:], strict=True)),
                }


def _supports_converted_tower(saved: SavedModel, options: EncoderOptions) -> bool:
    """Return whether `saved` needs only its untuned image tower, and `options` allow ONNX Runtime."""
    allows_onnx_runtime = options.device in ("auto", "cpu") and options.precision in ("auto", "fp32", "int8")
    return allows_onnx_runtime and bool(saved.card.image_tower)


def _rank_labels(probabilities: Floats, labels: Ints, top_k: int) -> Ints:
    """Return the `top_k` most probable classes of each image. Its entry of `labels` comes first even in a tie."""
    if top_k == 1:
        return labels[:, None]
    is_label = np.arange(probabilities.shape[1]) == labels[:, None]
    return (-probabilities - is_label).argsort(axis=1, kind="stable")[:, :top_k]
