"""Parity of each tuner with the outputs of its original code."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nerp import flip, prompts
from nerp.config.options import RunOptions
from nerp.data.dataset import Dataset, Split
from nerp.data.protocols import Scope
from nerp.evaluation.paper_settings.repository import TRAINERS
from nerp.images.decode import decode_image
from nerp.models.factory import create_model
from nerp.models.tuners.checkpoints import read_checkpoint
from nerp.models.tuners.registry import TUNERS
from nerp.pipeline import feature_cache
from nerp.pipeline.class_features import extract_class_features
from nerp.pipeline.mean_image import encode_pixels
from nerp.tasks.priors import compute_priors


def create_empty_dataset(name):
    return Dataset(name, Path(), True, (), Split.from_items(), Split.from_items(), Split.from_items())


class Reference:
    """A method's checkpoint, loaded as in a run, and the original code's outputs for it."""

    def __init__(self, method, shared_directory, context, backbone):
        directory = shared_directory / "reference/checkpoints" / method
        self.context = context
        self.shared_directory = shared_directory
        self.expected = json.loads((directory / "expected.json").read_text())
        self.eurosat = create_empty_dataset("eurosat")
        options = RunOptions(checkpoint=str(directory))
        self.model = create_model(context.workspace, options, backbone, self.eurosat, seed=1)
        mean_image = decode_image(str(shared_directory / "reference/mean_image.png"), backbone.preprocess)
        self.v, self.scale = encode_pixels(context, self.model, mean_image.astype(np.float32))

    def get_image_path(self, image):
        return str(self.shared_directory / "data/eurosat/2750" / image)

    def encode_classes(self, scope_name):
        names = tuple(self.expected[f"{scope_name}_classes"])
        neutral = prompts.get_phrase("neutral", "eurosat")
        context = TRAINERS[self.model.method].neutral_context if self.model.method in TRAINERS else "before"
        return extract_class_features(self.context, self.model, names, "eurosat", neutral, context, self.v, self.scale)

    def compute_logits(self, scope_name):
        images = feature_cache.hash_images(
            self.context, Split.from_items((self.get_image_path(name), 0) for name in self.expected["images"])
        )
        dataset = replace(self.eurosat, classes=tuple(self.expected[f"{scope_name}_classes"]))
        return self.build_head(scope_name)(
            feature_cache.extract_dataset_features(self.context, self.model, dataset, images)
        ).logits

    def build_head(self, scope_name):
        count = len(self.expected[f"{scope_name}_classes"])
        return self.model.build_head(
            self.encode_classes(scope_name), Scope(scope_name, 0, count, count if scope_name == "base" else 0)
        )

    def compute_priors(self):
        return compute_priors.__wrapped__(self.context, self.build_head("novel"), self.encode_classes("novel"))


@pytest.fixture(scope="module")
def reference(request, shared_directory, fp32_context, real_backbone):
    return Reference(request.param, shared_directory, fp32_context, real_backbone)


def parametrize_methods(*methods):
    return pytest.mark.parametrize("reference", methods, indirect=True)


@parametrize_methods(*TUNERS)
def test_method_and_logits_match_original(reference):
    assert reference.model.method == reference.expected["method"]
    for scope_name in ("base", "novel"):
        np.testing.assert_allclose(
            reference.compute_logits(scope_name), reference.expected[f"{scope_name}_logits"], rtol=0, atol=1e-3
        )


@parametrize_methods(*TUNERS)
def test_loss_and_gradients_match_original(reference):
    expected, model = reference.expected["train"], reference.model
    pixels = np.stack(
        [decode_image(reference.get_image_path(name), model.backbone.preprocess) for name in expected["images"]]
    )
    tuner, images = model.tuner.requires_grad_(True), torch.from_numpy(pixels)
    with reference.context.acquire_model(model.backbone) as clip:
        templates = model.recipe.resolve_templates("eurosat")
        classes = tuner.build_prompts(clip, reference.expected["base_classes"], templates, training=True)
        inputs = images if tuner.tunes_vision else clip.vision(images)
        loss = tuner.compute_loss(clip, inputs, torch.tensor(expected["labels"]), classes)
    loss.backward()
    norms = {tuner.to_original_name(name): float(tensor.grad.norm()) for name, tensor in tuner.named_parameters()}
    tuner.requires_grad_(False)

    assert loss.item() == pytest.approx(expected["loss"], abs=1e-3)
    assert norms == pytest.approx(expected["gradient_norms"], rel=1e-3)


@parametrize_methods(*TUNERS)
def test_learning_rate_schedule_matches_original(reference):
    recipe = reference.model.recipe
    rates = [recipe.compute_learning_rate(epoch) for epoch in range(recipe.epochs)]
    assert rates == pytest.approx(reference.expected["learning_rate_by_epoch"], rel=1e-5)


@parametrize_methods("cocoop", "promptsrc", "mma", "mmrl")
def test_plain_priors_and_corrected_predictions_match_original(reference):
    priors, expected = reference.compute_priors(), reference.expected["corrected"]
    for prior_type in ("text", "image"):
        np.testing.assert_allclose(
            getattr(priors, prior_type), reference.expected["priors"][prior_type], rtol=0, atol=1e-3
        )
    thresholds = {"tau": expected["tau"], "delta": expected["delta"]}
    labels = flip(reference.compute_logits("novel"), priors.text + priors.image, expected["pairs"], **thresholds)
    assert labels.tolist() == expected["argmax_after"]


@parametrize_methods("cocoop", "promptsrc", "mma", "mmrl")
def test_residual_priors_match_original(reference):
    for prior_type in ("text_residual", "image_residual"):
        actual = getattr(reference.compute_priors(), prior_type)
        np.testing.assert_allclose(actual, reference.expected["priors"][prior_type], rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", TUNERS)
def test_frozen_keys_of_full_checkpoint_are_ignored(shared_directory, workspace, real_backbone, method):
    directory = shared_directory / "reference/checkpoints" / method
    lines = [line for file in directory.glob("keys*.txt") for line in file.read_text().splitlines()]
    state = {line.split()[0]: torch.zeros(1) for line in lines if not line.startswith("#")}
    state.update(read_checkpoint(str(directory), dataset="", seed=0).tensors)
    torch.save({"state_dict": state}, "model.pth.tar-2")
    options = RunOptions(checkpoint="model.pth.tar-2")
    assert create_model(workspace, options, real_backbone, create_empty_dataset("dtd"), seed=2).method == method
