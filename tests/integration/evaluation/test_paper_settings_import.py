"""`nerp import-settings` on a synthetic repository with the layout of the authors'."""

import gzip
import json
import tomllib
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nerp.cli.commands import app
from nerp.config.options import RunOptions
from nerp.errors import NerpError
from nerp.evaluation.paper_settings.importer import import_settings
from support import fakes

CONFIG = """
open("ran", "w")

def settings(dataset, trainer, subsample):
    if trainer == "Other":
        values = {"EuroSAT": {"TEST.TAU": 9}}.get(dataset, {})
    elif trainer == "MultiModalAdapter_NeRP":
        if subsample == "new":
            values = {
                "EuroSAT": {"TEST.TAU": -40.0, "TEST.THRES": 50, "TEST.RESIDUAL_TEXT_PRIOR": True},
                "DescribableTextures": {
                    "TEST.FLIP_BY_PROB": True, "TEST.FLIP_BY_ENTROPY": True, "TEST.FLIP_RULE": "AND"
                },
                "Food101": {"TEST.TEXT_PRIOR_COE": 0.5},
                "UCF101": {},
                "Birds": {},
            }.get(dataset, {})
        else:
            values = {"EuroSAT": {"TEST.TAU": -30.0}, "ImageNetA": {"TEST.TAU": -20.0}}.get(dataset, {})
"""
PAIRS = {
    "EuroSAT_sub": [["DOG", "eel"], ["dog", "yak"], ["ant", "fox"], ["fox", "fox"]],
    "DescribableTextures_sub": [["eel", "fox"], ["eel", "gnu"]],
    "Food101_sub": [],
    "EuroSAT": [["ant", "fox"]],
    "ImageNetA": [["ant", "cat"]],
}
TRANSFER_RECIPE = """
OPTIM: {MAX_EPOCH: 1, WARMUP_EPOCH: 1, WARMUP_CONS_LR: 2e-5}
INPUT: {RRCROP_SCALE: "(0.25, 1)"}
TRAINER: {MMADAPTER: {ADAPTER_START: 11, ADAPTER_END: 12, ADAPTER_DIM: 32}}
"""


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "clone"
    files = {
        "train.py": b"def extend(cfg):\n  cfg.TEST.TAU = 0.25\n  cfg.TEST.THRES = 3.0\n  cfg.TEST.ENTROPY_THRES = 0.5",
        "trainers/config.py": CONFIG.encode(),
        "priors/MMA_NeRP/class_pairs.json.gz": gzip.compress(json.dumps(PAIRS).encode()),
        "configs/trainers/MultiModalAdapter/vit_b16_ep1_cross_datasets.yaml": TRANSFER_RECIPE.encode(),
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    with zipfile.ZipFile(root / "priors/train_image_mean.zip", "w") as archive:
        for label, name in enumerate(("EuroSAT", "DescribableTextures", "Food101", "ImageNet")):
            archive.write(fakes.draw_image(tmp_path / "mean.png", label), f"{name}_train_image_mean.png")
    fakes.create_standard_dataset(tmp_path / "data", "eurosat")
    return root


def test_import_translates_settings_and_reports_skipped(clone):
    result = CliRunner().invoke(app, ["import-settings", str(clone), "--tuner", "mma", "--out", "out"])
    assert result.exit_code == 0, result.stderr
    assert not Path("ran").exists()
    tables = tomllib.loads(Path("out/nerp.toml").read_text())["datasets"]
    assert tables == {
        "dtd": {"tau": 0.25, "delta": 3.0, "text_prior": "plain", "image_prior": "plain"}
        | {"min_entropy": 0.5, "max_confidence": 0.6, "rule": "and"}
        | {"pairs": "pairs/dtd.json", "mean_image": "mean_images/dtd.png"},
        "eurosat": {"tau": -40.0, "delta": 50, "text_prior": "residual", "image_prior": "plain"}
        | {"pairs": "pairs/eurosat.json", "mean_image": "mean_images/eurosat.png"},
    }
    assert json.loads(Path("out/pairs/eurosat.json").read_text()) == [["dog", "eel"]]
    for expected_text in (
        "'ant', 'yak'",
        "Skipped Birds",
        "TEST.TEXT_PRIOR_COE",
        "UCF101 (base-to-novel): the clone has no pairs",
    ):
        assert expected_text in result.stdout
    assert "Imported 2 base-to-novel and 2 transfer settings" in result.stdout

    transfer = RunOptions.load(config="out/transfer/nerp.toml", set=["crop_area=0.5"])
    assert (transfer.tuner, transfer.protocol, transfer.resolve_for_dataset("imagenet_a").tau) == (
        "mma",
        "cross-dataset",
        -20,
    )
    recipe = {"epochs": "1", "warmup_rate": "2e-05", "first_block": "10", "blocks": "2", "crop_area": "0.5"}
    assert transfer.resolve_for_dataset("imagenet").recipe_overrides == recipe


@pytest.mark.slow
def test_run_uses_imported_settings(clone, run, caplog):
    import_settings(clone, "mma", Path("out"), Path("data"))
    fakes.create_standard_dataset(Path("data"), "dtd")
    result = run("all", config="out/nerp.toml", epochs=1)
    columns = "dataset, evidence, tau, delta, intercept, text_form, image_form, min_entropy, rule"
    assert result.rows(columns, "calibrations", "scope = 'novel'") == [
        ("dtd", "fixed", 0.25, 3.0, 0, "plain", "plain", 0.5, "and"),
        ("eurosat", "fixed", -40, 50, 0, "residual", "plain", None, "or"),
    ]
    edges = result.rows("scope, from_class, to_class", "calibration_edges", "dataset = 'eurosat' AND scope <> 'all'")
    assert edges == [("novel", "dog", "eel"), ("novel", "eel", "dog")]
    assert result.rows("DISTINCT tuner, graph_source", "results") == [("mma", "imported")]
    assert "not in dtd: 'gnu'" in caplog.text

    for name in ("imagenet", "imagenet_a"):
        fakes.create_standard_dataset(Path("data"), name)
    result = run("imagenet_a", config="out/transfer/nerp.toml", protocol="domain-generalization")
    assert result.rows("tau, edges", "calibrations") == [(-20, 2)]
    assert result.rows("recipe ->> 'first_block'", "models") == [("10",)]


def test_import_is_idempotent_and_never_overwrites(clone):
    for _ in range(2):
        import_settings(clone, "mma", Path("out"), Path("data"))
    Path("existing").mkdir()
    Path("existing/nerp.toml").write_text("shots = 1")
    with pytest.raises(NerpError, match=r"existing/nerp\.toml exists"):
        import_settings(clone, "mma", Path("existing"), Path("data"))
    assert [path.read_text() for path in Path("existing").iterdir()] == ["shots = 1"]


@pytest.mark.parametrize(
    ("tuner", "file", "content", "message"),
    [
        ("mmrl", "train.py", "", "no settings for MMRL_NeRP"),
        ("mma", "trainers/config.py", None, "is not a clone"),
        ("mma", "trainers/config.py", CONFIG.replace("-40.0", "open('ran', 'w')"), "Cannot read"),
        ("mma", "trainers/config.py", CONFIG.replace("-40.0", "'low'"), "EuroSAT is not valid, tau"),
        ("mma", "priors/MMA_NeRP/class_pairs.json.gz", "version https://git-lfs", "Cannot read"),
        ("mma", "priors/train_image_mean.zip", "cut off", "Cannot read"),
    ],
)
def test_invalid_clone_is_rejected_without_output(clone, tuner, file, content, message):
    if content is None:
        (clone / file).unlink()
    else:
        (clone / file).write_text(content)
    with pytest.raises(NerpError, match=message):
        import_settings(clone, tuner, Path("out"), Path("data"))
    assert not Path("out").exists()
    assert not Path("ran").exists()
