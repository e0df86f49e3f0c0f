from collections import Counter

import pytest
import torch
from PIL import ExifTags, Image

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import RunOptions
from nerp.data import sampling
from nerp.data.catalog import open_dataset
from nerp.errors import NerpError
from nerp.models.factory import create_model
from nerp.models.tuners import training
from nerp.models.tuners.registry import TUNERS
from nerp.pipeline import crops, feature_cache, tuner_cache
from nerp.pipeline.context import RunContext
from support import fakes


def train_tuner(dataset, tiny_clip, seed=1, on_start=lambda context: None, **overrides):
    options = RunOptions(backbone=tiny_clip, precision="fp32", **overrides)
    context = RunContext(options)
    source = open_dataset(str(dataset), None)
    model = create_model(context.workspace, options, resolve_backbone(context.workspace, tiny_clip, ""), source, seed)
    shots = feature_cache.hash_images(context, sampling.sample_shots(source, class_count=3, shot_count=4, seed=1)[0])
    on_start(context)
    model = tuner_cache.load_or_train_tuner(context, model, source, source.texts[:3], shots, seed)
    return model.tuner, context.work_counts


@pytest.mark.parametrize("method", TUNERS)
def test_training_updates_every_parameter_and_is_cached(animals, tiny_clip, method):
    untrained, _ = train_tuner(animals, tiny_clip, tuner=method, epochs=2, set=["rate=0", "warmup_rate=0"])
    trained, work_counts = train_tuner(animals, tiny_clip, tuner=method, epochs=2)
    cached, cached_work_counts = train_tuner(animals, tiny_clip, tuner=method, epochs=2)
    assert work_counts["training steps"] == 2 * max(1, 12 // trained.recipe.batch)
    assert all((tensor != untrained.state_dict()[name]).any() for name, tensor in trained.state_dict().items())
    assert (cached.key, cached_work_counts) == (trained.key, {})


@pytest.mark.parametrize("method", ["coop", "promptsrc", "mmrl"])
def test_resumed_training_matches_uninterrupted(animals, tiny_clip, monkeypatch, method):
    overrides = {"tuner": method, "epochs": 4, "set": ["batch=4"]}
    uninterrupted, _ = train_tuner(animals, tiny_clip, workspace="uninterrupted", **overrides)

    def interrupt_third_epoch(context):
        context.stop_event.is_set = lambda: context.work_counts["training steps"] >= 7

    monkeypatch.setattr(training, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(NerpError, match="interrupted"):
        train_tuner(animals, tiny_clip, on_start=interrupt_third_epoch, **overrides)
    resumed, work_counts = train_tuner(animals, tiny_clip, **overrides)
    assert work_counts["training steps"] == 6
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_seeds_differ_and_share_crop_features(animals, tiny_clip):
    first, work_counts = train_tuner(animals, tiny_clip, tuner="tcp", epochs=3)
    second, second_work_counts = train_tuner(animals, tiny_clip, seed=2, tuner="tcp", epochs=3)
    assert first.key != second.key
    assert (work_counts["images encoded"], second_work_counts["images encoded"]) == (36, 0)
    assert train_tuner(animals, tiny_clip, tuner="cocoop", epochs=2)[1]["images encoded"] == 0


def test_shots_are_decoded_once_within_memory_limit(animals, tiny_clip, monkeypatch, on_decode):
    for path in animals.glob("train/ant/*"):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        Image.open(path).save(path, exif=exif)
    decoded_paths = []
    on_decode(decoded_paths.append)
    options = {"tuner": "maple", "epochs": 3, "on_start": lambda context: decoded_paths.clear()}
    unlimited, _ = train_tuner(animals, tiny_clip, **options)
    assert list(Counter(decoded_paths).values()) == [1] * 12

    monkeypatch.setattr(crops, "MAX_DECODED_BYTES", 2 * 40 * 36 * crops.BYTES_PER_PIXEL)
    limited, _ = train_tuner(animals, tiny_clip, workspace="limited", **options)
    assert list(Counter(decoded_paths).values()).count(1) == 2
    assert limited.key == unlimited.key


def test_divergence_raises_and_saves_no_model(animals, tiny_clip, workspace):
    with pytest.raises(NerpError, match="diverged"):
        train_tuner(animals, tiny_clip, tuner="coop", epochs=6, set=["rate=1e30"])
    assert not list(workspace.models.glob("*"))


@pytest.mark.parametrize(
    ("word_count", "overrides"),
    [(80, {}), (66, {"set": ["tokens=16"]}), (66, {"set": ["frozen_template=" + "very " * 12 + "{}"]})],
)
def test_overlong_novel_name_is_rejected_before_training(tiny_clip, tmp_path, word_count, overrides):
    dataset = fakes.create_directory_dataset(tmp_path / "long", [*fakes.CLASSES[:5], "z " * word_count + "z"])
    contexts = []
    with pytest.raises(NerpError, match="longer than the 77 tokens"):
        train_tuner(dataset, tiny_clip, on_start=contexts.append, tuner="coop", epochs=1, **overrides)
    assert contexts[0].work_counts == {"models loaded": 1}
