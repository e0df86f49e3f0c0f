"""The real backbone on real images."""

from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

from nerp.config.options import CLIP_BACKBONE
from nerp.data.catalog import open_dataset

AUTHORS_PAIRS = """pink-yellow dahlia,orange dahlia
thorn apple,morning glory
pelargonium,tree mallow
watercress,wild pansy
watercress,hibiscus
"""
EUROSAT_TEMPLATE = "a centered satellite photo of {}."
PUBLISHED_EUROSAT_ACCURACY = (56.48, 64.05)  # zero-shot, on all base and all novel test images


@torch.no_grad()
def compute_open_clip_similarities(paths, class_names):
    """Return the cosine similarity of each of `paths` to each of `class_names`, [N, C]."""
    model, _, preprocess = open_clip.create_model_and_transforms(CLIP_BACKBONE, pretrained="openai")
    model.eval()
    tokens = open_clip.tokenize([EUROSAT_TEMPLATE.format(name) for name in class_names])
    images = torch.stack([preprocess(Image.open(path)) for path in paths])
    image_features = torch.cat([model.encode_image(batch, normalize=True) for batch in images.split(16)])
    return (image_features @ model.encode_text(tokens, normalize=True).T).numpy()


def test_zero_shot_eurosat_matches_open_clip(shared_directory, run):
    root = shared_directory / "data"
    result = run("eurosat", data_root=root, backbone=None, limit=30, evidence="base", shots=1, validation=0)
    (accuracies,) = result.rows("base, novel", "results", "corrector = 'none'")

    class_names = np.array(open_dataset("eurosat", root).classes)
    for scope, names, accuracy in zip(("base", "novel"), np.split(class_names, 2), accuracies, strict=True):
        rows = result.rows("path, original_label, true_label", "predictions", f"scope = '{scope}'")
        paths, labels, true_labels = map(np.array, zip(*rows, strict=True))
        expected = names[compute_open_clip_similarities(paths, names).argmax(axis=1)]
        assert len(expected) == 150
        np.testing.assert_array_equal(labels, expected)
        assert accuracy == pytest.approx(100 * np.mean(expected == true_labels))
    # Both could share a mistake in the labels or class names. 10 points are 2.5 standard errors of these samples.
    assert accuracies == pytest.approx(PUBLISHED_EUROSAT_ACCURACY, abs=10)


def test_authors_flower_pairs_reproduce_gain(shared_directory, run, refresh):
    root = shared_directory / "data"
    Path("pairs.csv").write_text(AUTHORS_PAIRS)
    refresh(open_dataset("oxford_flowers", root).classes, pairs="pairs.csv")
    result = run(
        "oxford_flowers",
        data_root=root,
        backbone=None,
        precision=None,
        shots=16,
        evidence="base",
        graph="g",
        tau=0.0,
        delta=2.0,
    )
    novel_accuracies = dict(result.rows("corrector, novel", "results", "corrector <> 'blend'"))
    assert novel_accuracies == pytest.approx({"none": 76.0, "nerp": 77.7}, abs=0.7)
