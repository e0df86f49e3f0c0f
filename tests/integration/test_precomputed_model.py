"""A model that is given as arrays, for which the expected diagnostics are known."""

import re
from pathlib import Path

import numpy as np
import pytest

from nerp.errors import NerpError
from nerp.report.page import render_page
from nerp.report.recorded_run import RecordedRun
from nerp.utils.arrays import normalize_rows
from support import fakes
from support.docs import read_code_blocks


@pytest.fixture
def arrays(animals):
    """Return a model whose `dog` prototype is shifted toward `eel` and the base class `ant`, in reverse class order."""
    paths = sorted(animals.glob("*/*/*.png"))
    labels = np.array([fakes.CLASSES.index(path.parent.name) for path in paths])
    t0 = np.eye(6, 8)
    t = t0.copy()
    t[3] += 0.3 * t0[0] + 0.4 * t0[4]
    features = t0[labels] + 0.9 * (labels == 4)[:, None] * t0[3] + np.random.default_rng(0).normal(0, 0.02, (60, 8))
    return {
        "paths": [f"/elsewhere/{path.relative_to(animals)}" for path in paths],
        "image_features": 3 * features,
        "classes": [name.upper() for name in fakes.CLASSES[::-1]],
        "class_features": t[::-1],
        "neutral": np.ones(8),
        "mean_image": features.mean(axis=0),
        "zero_shot_class_features": t0[::-1],
        "zero_shot_neutral": np.arange(8),
        "logit_scale": 10,
        "name": "Mine",
    }


def test_arrays_support_graph_correctors_tables_and_report(run, animals, arrays, workspace):
    np.savez("animals-1.npz", **arrays)
    result = run(animals, arrays="{dataset}-{seed}.npz", calibration="paper")
    assert set(result.model_work) == {"models loaded", "texts encoded"}  # for the embedding graph
    novel = dict(result.rows("method, round(novel)", "results"))
    assert (novel["Mine"], novel["Mine + NeRP (paper's calibration, validation labels)"]) == (67, 100)
    assert result.rows("DISTINCT corrector", "results") == [("blend",), ("nerp",), ("none",), ("pool",)]

    t = normalize_rows(arrays["class_features"][::-1])
    text_priors = [prior for _, prior in result.rows("label, text", "priors", "scope = 'all'")]
    assert text_priors == pytest.approx(10 * t @ normalize_rows(np.arange(8)))

    images = normalize_rows(arrays["image_features"][:24])
    logits = 10 * images @ t.T
    expected = np.column_stack([range(6), logits.mean(axis=0), logits.var(axis=0), 10 * images[:, :6].mean(axis=0)])
    columns = "label, mean_logit, logit_variance, zero_shot_mean_logit"
    np.testing.assert_allclose(result.rows(columns, "class_diagnostics", "scope = 'all'"), expected, atol=1e-4)

    shift = t[3] - np.eye(8)[3]
    shifts = result.rows("shift_in_base_span, shift_in_span_by_chance", "class_diagnostics", "label = 3")
    assert shifts[0] == pytest.approx((shift[0] ** 2 / (shift @ shift), 3 / 8), abs=1e-5)
    ranges = result.rows("true_label, min(x), max(x)", "pair_maps", "scope = 'novel' AND class_a = 'eel' GROUP BY 1")
    assert [(name, low * high > 0) for name, low, high in ranges] == [("dog", True), ("eel", True)]
    assert "Mine" in render_page(RecordedRun(workspace))


def test_file_may_contain_subset_of_training_images(run, animals, arrays):
    paths = np.array(arrays["paths"])
    is_included = np.array([not re.search(r"train[45]", path) for path in paths])
    trained_on = np.array([bool(re.search(r"(ant|bee|cat)/train[01]", path)) for path in paths])
    required = {name: arrays[name] for name in ("classes", "class_features", "neutral")}
    np.savez(
        "a.npz",
        paths=paths[is_included],
        image_features=arrays["image_features"][is_included],
        trained_on=trained_on[is_included],
        **required,
    )
    result = run(animals, arrays="a.npz", shots=0, validation=6)
    assert result.rows("DISTINCT tuner, skipped", "results") == [("arrays", 0)]
    assert result.rows("DISTINCT images", "calibrations", "scope = 'base'") == [(6,)]
    assert result.rows("DISTINCT text_residual, image", "priors") == [(None, 0)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"neutral": None}, "the array 'neutral' is missing"),
        ({"zero_shot_neutral": None}, "the array 'zero_shot_neutral' is missing"),
        ({"meanimage": np.ones(8)}, "did you mean 'mean_image'"),
        ({"neutral": np.ones(7)}, r"neutral must have the shape \[8\]"),
        ({"image_features": np.full((60, 8), np.nan)}, "image_features must not contain NaN"),
        ({"classes": list("abcdef")}, "classes does not contain 'ant'"),
        ({"paths": [Path("a")] * 60}, "but no objects"),
        ({"paths": ["a.png"] * 60}, r"one should end in ant/test0\.png"),
        ({"trained_on": np.ones(60, bool)}, "which is a test image or of a novel class"),
    ],
)
def test_invalid_file_is_rejected_before_model_loads(run, animals, arrays, monkeypatch, changes, message):
    monkeypatch.setattr("nerp.backbones.model.load_clip", None)
    np.savez("a.npz", **{name: value for name, value in (arrays | changes).items() if value is not None})
    with pytest.raises(NerpError, match=message):
        run(animals, arrays="a.npz")


def test_documented_example_runs(run, animals):
    random = np.random.default_rng(0)
    namespace = {
        "encode_images": lambda images: random.normal(size=(len(images), 8)),
        "encode_texts": lambda texts: random.normal(size=(len(texts), 8)),
        "paths": sorted(animals.glob("*/*/*.png")),
        "classes": fakes.CLASSES,
        "mean_image": None,
    }
    exec(read_code_blocks("guides/use-your-own-model.md", "python")[0], namespace)
    assert len(run(animals, arrays="mine.npz").rows("method", "results")) == 8
