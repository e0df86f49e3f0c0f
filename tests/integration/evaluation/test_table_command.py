import csv

import numpy as np
import pytest
from typer.testing import CliRunner

from nerp.cli.commands import app
from nerp.errors import NerpError
from support import fakes
from support.system import query_rows

FLIP_ALL_THRESHOLDS = {"tau": -50.0, "delta": 50.0}


def run_table_command(*arguments):
    return CliRunner().invoke(app, ["table", *arguments], catch_exceptions=False).stdout


def read_table_rows(*arguments):
    return list(csv.DictReader(run_table_command(*arguments, "--format", "csv").splitlines()))


@pytest.mark.slow
def test_table_reports_means_deviations_and_changes(run, animals, tmp_path, workspace):
    other_dataset = fakes.create_directory_dataset(tmp_path / "other & co", ["ant", "yak", "gnu", "owl"])
    settings = {"name": "my-run", "tuner": "coop", "epochs": 1, "evidence": "base", **FLIP_ALL_THRESHOLDS}
    run(animals, other_dataset, **settings)
    run(animals, other_dataset, seeds=[2, 3], **settings)
    rows = read_table_rows("--name", "my-run")
    assert [(row["dataset"], row["method"], row["seeds"]) for row in rows] == [
        (dataset, method, "3")
        for dataset in ("animals", "other & co", "Average of 2")
        for method in ("CoOp", "CoOp + NeRP (given thresholds)")
    ]

    sql = "SELECT base, novel FROM results WHERE corrector = ? ORDER BY dataset, seed"
    before, after = (
        np.reshape(query_rows(workspace.root, sql, name), (2, 3, 2)).mean(axis=0) for name in ("none", "nerp")
    )
    (base, novel), (old_base, old_novel) = after.mean(axis=0), before.mean(axis=0)
    hm = 2 * base * novel / (base + novel)
    expected = {"base": base, "hm": hm, "novel_sd": after[:, 1].std(ddof=1), "novel_change": novel - old_novel}
    expected["hm_change"] = hm - 2 * old_base * old_novel / (old_base + old_novel)
    assert {name: float(rows[-1][name]) for name in expected} == pytest.approx(expected)

    cell = f"{novel:.2f} ± {expected['novel_sd']:.2f}"
    assert cell in run_table_command("my-run").splitlines()[6]
    assert run_table_command("my-run", "--format", "markdown").startswith(
        "| Dataset | Method | Base | Novel | HM | Δ Base | Δ Novel |"
    )
    latex = run_table_command("my-run", "--format", "latex")
    assert r"other \& co & CoOp &" in latex
    assert latex.isascii()
    assert {row["seeds"] for row in read_table_rows()} == {"2"}  # only the latest run


@pytest.mark.slow
def test_table_selects_runs_by_name_and_labels_checkpoints(run, animals):
    trained = run(animals, name="trained", tuner="coop", epochs=1)
    run(animals, name="=loaded", checkpoint=trained.rows("file", "models")[0][0], evidence="base")
    assert [(row["run"], row["method"]) for row in read_table_rows("--name", "trained", "=loaded")] == [
        ("trained", "CoOp"),
        ("trained", "CoOp + NeRP (base labels)"),
        ("trained", "CoOp + NeRP (unlabelled pool)"),
        ("trained", "CoOp + NeRP (pool and novel labels)"),
        ("'=loaded", "CoOp checkpoint"),
        ("'=loaded", "CoOp checkpoint + NeRP (base labels)"),
    ]
    assert "pool head" not in run_table_command("trained")
    assert "CoOp + pool head (unlabelled pool)" in run_table_command(trained.report.run_id, "--all")
    with pytest.raises(NerpError, match="did you mean 'trained'"):
        run_table_command("traind")


def test_transfer_average_excludes_source(run, animals, tmp_path):
    targets = [fakes.create_directory_dataset(tmp_path / name, ["yak", "zebra"]) for name in ("a", "b")]
    run(animals, *targets, protocol="cross-dataset", source=str(animals), evidence="base", **FLIP_ALL_THRESHOLDS)
    assert [row["dataset"] for row in read_table_rows()][::2] == ["animals", "a", "b", "Average of 2"]
    assert run_table_command().split()[:5] == ["Dataset", "Method", "Accuracy", "Δ", "Accuracy"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"checkpoint": "missing"}, "missing does not exist"),
        ({"backbone": "ViT-nothing"}, "no backbone 'ViT-nothing'"),
        ({"graph": "absent"}, "no graph 'absent'"),
        ({"tau": 1.0}, "give both or neither"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_early_failure_is_recorded_and_reported(run, animals, workspace, overrides, message):
    with pytest.raises(NerpError, match=message):
        run(animals, name="broken", **overrides)
    ((status, name, error),) = query_rows(
        workspace.root, "SELECT status, name, error FROM runs JOIN failures USING (run_id)"
    )
    assert (status, name, message in error) == ("failed", "broken", True)
    with pytest.raises(NerpError, match=f"(?s)failed:.*{message}"):
        run_table_command()
