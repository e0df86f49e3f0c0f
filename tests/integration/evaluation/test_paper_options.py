"""The options that express the authors' settings, and the paper's calibration, through the flow."""

import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.classifier.classifier import Classifier
from nerp.config.options import RunOptions
from nerp.errors import NerpError
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.registry import create_tuner, get_recipe_type
from nerp.pipeline.class_features import extract_class_features
from support import fakes

FLIP_ALL_THRESHOLDS = {"tau": -50.0, "delta": 50.0}


@pytest.mark.slow
def test_gates_apply_to_run_and_fitted_model(run, fit, animals):
    def count_flips(**overrides):
        return run(animals, evidence="base", **overrides).rows("flips", "results", "corrector = 'nerp'")[0][0]

    assert count_flips(tau=-50.0, delta=-1.0, max_confidence=1.0) == 24
    assert count_flips(**FLIP_ALL_THRESHOLDS, min_entropy=9.0, max_confidence=1.0, rule="and") == 0

    fit(train=animals, tau=-50.0, delta=-1.0, max_confidence=1.0)
    predictions = Classifier.load("model").stream([animals / "test/ant/test0.png"])
    assert [row.label != row.original_label for row in predictions] == [True]


def test_dataset_options_override_global_options(run, refresh, animals, tmp_path):
    other_dataset = shutil.copytree(animals, tmp_path / "other")
    fakes.draw_image(tmp_path / "settings/mean.png", label=9)
    refresh(fakes.CLASSES, neighbours=1)
    Path("settings/custom.toml").write_text(
        'tuner = "coop"\nepochs = 1\ntau = 1\ndelta = 2\n'
        '[datasets.animals]\ntau = -3\nimage_prior = "residual"\ngraph = "g"\nmean_image = "mean.png"'
    )
    result = run(animals, other_dataset, config="settings/custom.toml", evidence="base")
    assert result.rows("DISTINCT dataset, tau, delta, text_form, image_form", "calibrations") == [
        ("animals", -3, 2, "plain", "residual"),
        ("other", 1, 2, "plain", "plain"),
    ]
    assert result.rows("dataset, name", "graphs_used", "scope = 'all'") == [("animals", "g"), ("other", "other/all")]
    assert result.rows("count(DISTINCT text), count(DISTINCT image)", "priors", "scope = 'all' AND label = 0") == [
        (1, 2)
    ]


def test_flags_override_conflicting_config_values():
    Path("nerp.toml").write_text(
        '[datasets.dtd]\ntau = 1\ndelta = 2\nmin_entropy = 1\ntext_prior = "residual"\npairs = "p.csv"\n'
        "[datasets.eurosat]\nset = {batch = 2, epochs = 3}"
    )
    options = RunOptions.load(calibration="paper", prior="plain", graph="g").resolve_for_dataset("dtd")
    assert (options.thresholds, options.min_entropy, options.prior_types, options.pairs) == (
        None,
        None,
        ("plain", "plain"),
        None,
    )
    assert RunOptions.load(epochs=1).resolve_for_dataset("eurosat").recipe_overrides == {"batch": "2", "epochs": 1}


@pytest.mark.parametrize(
    ("overrides", "config_text", "message"),
    [
        ({"min_entropy": 1}, "", "need tau and delta"),
        ({}, "[datasets.dtd]\ntau = 1", r"\[datasets.dtd\]: tau and delta go together"),
        ({"calibration": "paper", **FLIP_ALL_THRESHOLDS}, "", "cannot be given too"),
        ({"calibration": "paper", "validation": 0}, "", "validation is 0"),
        ({"graph": "g", "pairs": "p.csv"}, "", "give one"),
    ],
)
def test_conflicting_options_are_rejected(overrides, config_text, message):
    Path("nerp.toml").write_text(config_text)
    with pytest.raises(NerpError, match=message):
        RunOptions.load(**overrides)


@pytest.mark.parametrize("neutral", ["a photo of an object.", "texture."])
@pytest.mark.parametrize("context", ["over", "none"])
def test_neutral_context_overwrites_or_omits_tokens(fp32_context, tiny_clip, neutral, context):
    backbone = resolve_backbone(fp32_context.workspace, tiny_clip, "")
    recipe = get_recipe_type("cocoop").from_published("cocoop", None, {})
    tuner = create_tuner("cocoop", recipe, backbone).requires_grad_(False)
    model = TunedModel("cocoop", recipe, backbone, backbone, tuner)
    u, default_u = (
        extract_class_features(fp32_context, model, ("ant", "bee"), None, neutral, mode, None, 1.0).u
        for mode in (context, "before")
    )

    def overwrite_context(module, tokens, embeddings):
        embeddings[:, 1:5] = tuner.context

    reference = open_clip.create_model(tiny_clip).eval()
    if context == "over":
        reference.token_embedding.register_forward_hook(overwrite_context)
    with torch.no_grad():
        expected = reference.encode_text(open_clip.tokenize([neutral]), normalize=True)[0]
    np.testing.assert_allclose(u, expected, atol=1e-5)
    assert not np.allclose(u, default_u, atol=1e-3)


@pytest.mark.slow
def test_paper_calibration_uses_validation_labels_only(run, tmp_path, on_decode):
    fakes.create_standard_dataset(tmp_path / "data", "dtd", counts=(6, 3, 2))
    decoded_paths = []
    on_decode(decoded_paths.append)
    result = run("dtd", calibration="paper", evidence="base", validation=3)
    assert not [
        path for path in decoded_paths if Path(path).name.startswith(("dtd_train_3", "dtd_train_4", "dtd_train_5"))
    ]
    assert result.rows("evidence, calibration, method", "results", "corrector = 'nerp'") == [
        ("novel-val", "paper", "Zero-shot + NeRP (paper's calibration, validation labels)")
    ]
    assert result.rows("scope, images, tau >= 0", "calibrations") == [
        ("all", 18, True),
        ("base", 9, True),
        ("novel", 9, True),
    ]

    with_pool = run("dtd", calibration="paper", validation=3)
    assert with_pool.rows("scope, tau, delta, edges", "calibrations") == result.rows(
        "scope, tau, delta, edges", "calibrations"
    )
    assert with_pool.rows("evidence", "results", "corrector = 'pool'") == [("novel-val",), ("pool",)]


def test_report_notes_inactive_prior_gate(run, animals):
    result = run(animals, evidence="base", **FLIP_ALL_THRESHOLDS)
    assert result.rows("DISTINCT edges_blocked, edges_against_prior = edges / 2", "calibrations") == [(0, True)]
    assert "The prior gate blocks no edge in 3 of the 3 calibrations" in " ".join(result.report.notes)
    assert run(animals, evidence="base", tau=0.0, delta=50.0).rows(
        "DISTINCT edges_blocked = edges", "calibrations"
    ) == [(True,)]
