"""Evaluate a model directory on labelled images, and record the result in the workspace."""

import json
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nerp.classifier.classifier import Classifier
from nerp.classifier.evaluation_set import open_evaluation_set
from nerp.classifier.evaluation_tables import build_evaluation_tables, exclude_training_images
from nerp.classifier.inputs import substitute_encoded_images
from nerp.config.options import EncoderOptions
from nerp.data.catalog import check_workspace_outside_data
from nerp.data.file_listing import escape_path
from nerp.errors import NerpError
from nerp.evaluation.recorder import RunRecorder
from nerp.report.recorded_run import RecordedRun
from nerp.store.embeddings import read_backbone_metadata
from nerp.store.workspace import Workspace

DEFAULT_TOP_K = 5


def evaluate_model(
    model_directory: Path,
    data_path: Path,
    options: EncoderOptions,
    *,
    top_k: int | None = None,
    classes_file: Path | None = None,
    features_file: Path | None = None,
    backbone: str | None = None,
    pretrained: str | None = None,
) -> RecordedRun:
    """Score the model in `model_directory` on the labelled images at `data_path`, and return the recorded run.

    Args:
        top_k: the k of top-k accuracy; by default `DEFAULT_TOP_K`, but less than the class count.
        classes_file: a class list that maps the data's labels to names.
        features_file: the images' features from `nerp encode`.
        backbone, pretrained: the location of the backbone's weights, if they have moved.
    """
    check_workspace_outside_data(options.workspace, data_path.resolve())
    workspace = Workspace(options.workspace)
    if not os.access(workspace.root, os.W_OK):
        raise NerpError(f"The result cannot be recorded in {workspace.root}, which is read-only; set --workspace.")

    recorder = RunRecorder()
    classifier = Classifier.from_options(model_directory, options, backbone=backbone, pretrained=pretrained)
    card = classifier.saved.card
    extractor = classifier.extractor
    data = open_evaluation_set(extractor.workspace, data_path, card.labels, card.names, classes_file)
    images = exclude_training_images(data, classifier.saved.labelled_digests)

    top_k = top_k or min(DEFAULT_TOP_K, len(card.labels) - 1)
    if features_file is None and read_backbone_metadata(data_path):  # a features file with an added label column
        features_file = data_path
    inputs = substitute_encoded_images(images.paths, features_file, extractor.untuned_backbone)
    stream = classifier.stream_inputs(inputs, top_k=top_k)
    predictions = tqdm(stream, "Classifying", len(images), unit="", delay=3, disable=None)

    metadata: dict[str, Any] = {
        "model": escape_path(str(model_directory.resolve())),
        "tuner": card.tuner,
        "corrector": card.corrector,
    }
    if card.base_class_count and not classifier.saved.labelled_digests:  # older models do not store the digests
        metadata["fitted_on"] = None
    recorder.add_tables(build_evaluation_tables(data, images, predictions, card.labels, metadata))
    recorder.run_metadata |= {"protocol": "evaluate", "options": json.dumps({"top_k": top_k}), "partial": False}
    recorder.publish(extractor.context, extractor.model.backbone)
    return RecordedRun(workspace, recorder.run_id)
