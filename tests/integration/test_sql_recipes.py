"""Execute every SQL block of the manual's SQL recipes, and check its result."""

import re
from collections import Counter

import pytest

from nerp.graph import versions
from nerp.graph.graph import Answer, Graph
from nerp.report.recorded_run import RecordedRun
from nerp.store import database
from nerp.store.workspace import Workspace
from support import fakes
from support.docs import read_section
from support.synthetic_runs import CLASS_NAMES, SyntheticRun, record_evaluation

PAGE = read_section("guides/analyze-results.md", "SQL recipes")
RECIPES = dict(re.findall(r"^### ([^\n]+).*?```sql\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
PATHS = [f"/data/{name}_{number}.jpg" for name in CLASS_NAMES for number in range(20)]
CHECKS = {}


def register_check(header):
    return lambda check: CHECKS.setdefault(header, check)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("recipes"))
    for run_id in ("first", "second"):
        SyntheticRun(workspace, run_id).add_dataset("a'b", CLASS_NAMES, paths=PATHS).add_dataset(
            "other", CLASS_NAMES
        ).write_records()
    directory = tmp_path_factory.mktemp("labelled")
    fakes.create_class_directories(directory, CLASS_NAMES[:2], 2)
    record_evaluation(workspace, directory, CLASS_NAMES, lambda path: "ant", model="worse")
    record_evaluation(workspace, directory, CLASS_NAMES, lambda path: path.parent.name, model="better")
    for named in (["owl", "jay"], ["owl", "a'b"]):
        answers = [Answer(class_name="hen", named=named)]
        graph = Graph(name="birds", classes=["a'b", "hen", "jay", "owl"], source="imported", answers=answers)
        versions.commit_graph(workspace, graph)
    return RecordedRun(workspace, "first"), RecordedRun(workspace, "second")


@pytest.mark.parametrize("header", RECIPES)
def test_recipe(two_runs, header):
    assert len(RECIPES) == PAGE.count("```sql")
    rows = database.run_query(two_runs[0].workspace, RECIPES[header]).to_pylist()
    assert rows
    CHECKS[header](rows, *two_runs)


def index_rows(rows, keys, value):
    return {tuple(row[key] for key in keys.split()): row[value] for row in rows}


def read_records(run, table):
    return database.run_query(run.workspace, f"FROM {table} WHERE run_id = ?", [run.id]).to_pylist()


@register_check("Which model is better")
def check_model_ranking(rows, *_):
    assert [(row["backbone"], row["accuracy"]) for row in rows] == [
        ("backbone of better", 100),
        ("backbone of worse", 50),
    ]
    assert rows[0]["test_set"] == rows[1]["test_set"]


@register_check("The paper's table")
def check_latest_means(rows, first, second):
    latest = second.get_rows("results")
    assert index_rows(rows, "dataset corrector evidence", "hm") == pytest.approx(
        index_rows(latest, "dataset corrector evidence", "hm")
    )
    assert rows[-1]["dataset"] == "mean of 2"


@register_check("Gains that are not noise")
def check_significant_gains(rows, first, second):
    significant = [row for row in second.get_rows("gains") if (row["gain_low"] or 0) > 0 or (row["gain_high"] or 0) < 0]
    keys = "dataset scope corrector evidence"
    assert index_rows(rows, keys, "gain") == pytest.approx(index_rows(significant, keys, "gain"))


@register_check("The most asymmetric pairs")
def check_asymmetric_pairs(rows, first, second):
    assert {(row["a"], row["b"]) for row in rows[:6]} == {("hen", "gnu"), ("River", "Sea or Lake"), ("pig", "owl")}
    for recipe, report in (("a_as_b", "a_as_b_before"), ("a_as_b_after",) * 2, ("b_as_a_after",) * 2):
        means = index_rows(second.get_rows("pairs"), "scope corrector evidence dataset class_a class_b", report)
        for pair, images in index_rows(rows[:6], "dataset a b", recipe).items():
            assert images == pytest.approx(3 * means["novel", "nerp", "pool", *pair])


@register_check("The history of one image")
def check_image_history(rows, *runs):
    flips = [row for run in runs for row in read_records(run, "flips") if row["path"] == "/data/River_12.jpg"]
    keys = "run_id seed scope corrector evidence label"
    assert index_rows([row for row in rows if row["label"]], keys, "margin") == index_rows(flips, keys, "margin") != {}
    assert Counter(index_rows(rows, "run_id seed scope", "true_label").values()) == {"River": 2 * 3 * 2}


@register_check("What changed between two graphs")
def check_graph_diff(rows, *_):
    assert [tuple(row.values()) for row in rows] == [("added", "a'b", "hen"), ("removed", "hen", "jay")]


@register_check("What changed between two runs")
def check_run_diff(rows, *runs):
    old, new = (index_rows(run.get_rows("results"), "dataset corrector evidence", "novel") for run in runs)
    expected = {key: new[key] - old[key] for key in new if key[0] != "mean of 2"}
    assert index_rows(rows, "dataset corrector evidence", "novel") == pytest.approx(expected)


@register_check("Which images changed between two runs")
def check_changed_predictions(rows, *runs):
    old, new = (index_rows(read_records(run, "predictions"), "scope seed path", "original_label") for run in runs)
    expected = {key[1:]: label for key, label in new.items() if key[0] == "all" and label != old[key]}
    assert index_rows(rows, "seed path", "became") == expected
