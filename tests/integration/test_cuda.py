"""Parity of the CUDA path with the CPU path."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nerp
from nerp.backbones import dataloader
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.errors import NerpError
from nerp.models.tuners import training
from nerp.models.tuners.registry import TUNERS
from support import fakes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PRIOR_COLUMNS = "scope, label, text, image"


def read_priors(result):
    return np.array([row[2:] for row in result.rows(PRIOR_COLUMNS, "priors")])


@pytest.mark.parametrize("tuner", ["zeroshot", *TUNERS])
def test_fp32_training_and_predictions_match_cpu(run, animals, tuner):
    options = {"tuner": tuner, "epochs": 2, "tau": 0.0, "delta": 2.0, "seeds": [1, 2]}
    cpu, cuda = (run(animals, device=device, workspace=device, **options) for device in ("cpu", "cuda"))
    assert cuda.rows("device", "runs") == [("cuda:0",)]
    np.testing.assert_allclose(read_priors(cuda), read_priors(cpu), atol=0.05)
    assert cuda.predictions == cpu.predictions


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("tuner", TUNERS)
def test_mixed_precision_priors_match_fp32(run, animals, tuner, precision):
    mixed = run(animals, device="cuda", precision=precision, tuner=tuner, epochs=2)
    ((file,),) = mixed.rows("file", "models")
    np.testing.assert_allclose(read_priors(mixed), read_priors(run(animals, checkpoint=file)), atol=1.0)


def test_decoding_processes_preserve_order_and_skipped_images(run, animals, monkeypatch):
    (animals / "test/bee/test1.png").write_text("no image")
    monkeypatch.setattr(dataloader, "VIEWS_PER_PROCESS", 4)
    monkeypatch.setattr(dataloader, "CUDA_BATCH_SIZE", 5)
    cpu, cuda = (run(animals, device=device, workspace=device) for device in ("cpu", "cuda"))
    assert cuda.predictions == cpu.predictions
    assert cuda.rows("path", "skipped_images") == [(str(animals / "test/bee/test1.png"),)]


@pytest.mark.parametrize("tuner", ["cocoop", "mmrl"])
def test_model_fitted_on_cuda_predicts_same_labels_on_cpu(fit, animals, tuner):
    fit(train=animals, tuner=tuner, epochs=1, device="cuda", corrector="blend")
    models = (nerp.Classifier.load("model", device=device, precision="fp32") for device in ("cpu", "cuda"))
    cpu, cuda = (model.predict(animals / "test") for model in models)
    assert [row.label for row in cuda] == [row.label for row in cpu]


@pytest.fixture(scope="module")
def long_sequence_clip(tmp_path_factory):
    """A CLIP with 577 image tokens and heads of width 64, for which torch selects a real model's attention kernels."""
    vision_config = {"image_size": 96, "layers": 12, "width": 128, "patch_size": 4}
    return fakes.save_random_clip(tmp_path_factory.mktemp("long"), fakes.TINY_CONFIG | {"vision_cfg": vision_config})


def read_weights(result):
    ((file,),) = result.rows("file", "models")
    return load_file(file)


@pytest.mark.parametrize(
    ("tuner", "precision"),
    [("tcp", "bf16"), ("promptsrc", "bf16"), ("mmrl", "fp16"), ("mma", "fp32")],
)
def test_training_is_deterministic(run, animals, long_sequence_clip, tuner, precision):
    options = {"backbone": long_sequence_clip, "device": "cuda", "precision": precision, "tuner": tuner, "epochs": 2}
    first = run(animals, workspace="first", **options)
    second = run(animals, workspace="second", **options)
    torch.testing.assert_close(read_weights(first), read_weights(second), rtol=0, atol=0)


@pytest.mark.parametrize("tuner", ["promptsrc", "mmrl"])
def test_resumed_training_matches_uninterrupted(run, animals, monkeypatch, tuner):
    options = {"device": "cuda", "precision": "fp16", "tuner": tuner, "epochs": 6}
    uninterrupted = run(animals, workspace="uninterrupted", **options)

    def fail_in_epoch_3(trainer, end_epoch=training.Trainer._end_epoch):
        if trainer.epoch == 3:
            raise NerpError("injected failure")
        end_epoch(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(training, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(training.Trainer, "_end_epoch", fail_in_epoch_3)
        with pytest.raises(NerpError, match="injected failure"):
            run(animals, **options)
    resumed = run(animals, **options)
    assert resumed.work["training steps"] == uninterrupted.work["training steps"] // 2
    torch.testing.assert_close(read_weights(resumed), read_weights(uninterrupted), rtol=0, atol=0)


def test_fp32_convolutions_match_cpu(workspace, tmp_path):
    config = fakes.TINY_CONFIG | {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 32}}
    backbone = resolve_backbone(workspace, fakes.save_random_clip(tmp_path / "resnet", config), "")
    pixels = torch.randint(256, (8, 64, 64, 3), dtype=torch.uint8)
    expected = load_clip(backbone, torch.device("cpu"), torch.float32).vision(pixels)
    actual = load_clip(backbone, torch.device("cuda"), torch.float32).vision(pixels.cuda())
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-6)
