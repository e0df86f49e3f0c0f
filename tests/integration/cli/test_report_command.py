import csv
from pathlib import Path
from typing import get_args

import pytest
from typer.testing import CliRunner

from nerp.cli.commands import app
from nerp.errors import NerpError
from nerp.report import TableName
from nerp.report.recorded_run import RecordedRun
from support.synthetic_runs import UNSAFE_NAMES, SyntheticRun, record_sample_runs


@pytest.fixture(scope="module")
def sample_workspace(tmp_path_factory):
    return record_sample_runs(tmp_path_factory.mktemp("runs"))


@pytest.fixture
def invoke_cli(sample_workspace):
    workspace = ["--workspace", str(sample_workspace.root)]
    return lambda *arguments: CliRunner().invoke(app, [*arguments, *workspace], catch_exceptions=False).stdout


def test_report_defaults_to_latest_run_with_results(invoke_cli, sample_workspace):
    path = Path(invoke_cli("report").strip())
    assert path == sample_workspace.root / "reports/plain.html"
    assert "<title>nerp report plain</title>" in path.read_text()


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.md", "| dataset | tuner"), ("b.TEX", r"\begin{tabular}"), ("new/c.csv", "dataset,"), ("d.html", "<!doctype")],
)
def test_suffix_selects_format(invoke_cli, name, start):
    assert invoke_cli("report", "--run", "old", "--out", name) == f"{name}\n"
    assert Path(name).read_text().lstrip().startswith(start)


def test_transfer_run_exports_every_table(invoke_cli):
    tables = {name: invoke_cli("report", "--run", "transfer", "--table", name) for name in get_args(TableName)}
    assert all(text.startswith("| dataset |") for text in tables.values())
    assert tables["results"].startswith("| dataset | tuner | corrector | evidence | seeds | accuracy |\n")


def test_exports_escape_class_names(invoke_cli):
    arguments = ("report", "--run", "unsafe", "--table", "classes", "--format")
    names = {row["class_name"] for row in csv.DictReader(invoke_cli(*arguments, "csv").splitlines())}
    assert names == {*UNSAFE_NAMES, "'=1+1"} - {"=1+1"}
    assert r"& \textless{}script\textgreater{} &" in invoke_cli(*arguments, "latex")
    assert r"| \<script\> |" in invoke_cli(*arguments, "markdown")

    pivot = "PIVOT (SELECT class_name FROM priors WHERE class_name IN ('a''b', '=1+1')) ON class_name USING count(*)"
    assert invoke_cli("sql", pivot, "--format", "csv") == "'=1+1,a'b\n2,2\n"
    assert "=1+1 & a'b" in invoke_cli("sql", pivot, "--format", "latex")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--run", "plian"], r"no run 'plian' \(did you mean 'plain'\?\)"),
        (["--run", "' OR true --"], "There is no run"),
        (["--run", "empty"], "The run empty has no results"),
        (["--table", "gains", "--out", "gains.html"], "--table exports as"),
    ],
)
def test_invalid_arguments_are_rejected(invoke_cli, arguments, message):
    with pytest.raises(NerpError, match=message):
        invoke_cli("report", *arguments)


def test_workspace_without_results_is_rejected(workspace):
    SyntheticRun(workspace, "empty").write_records(status="failed")
    with pytest.raises(NerpError, match=r"No run in .* has results"):
        RecordedRun(workspace)
