"""Compare the report's tables with reference counts over individual images."""

from collections import Counter

import numpy as np
import pytest

from nerp.graph import versions
from nerp.graph.graph import Answer, Graph
from nerp.report.payload import build_report_payload
from nerp.report.recorded_run import RecordedRun
from nerp.store import database
from support.synthetic_runs import CLASS_NAMES, SyntheticRun


def filter_rows(rows, **conditions):
    return [row for row in rows if conditions.items() <= row.items()]


def read_novel_labels(run, dataset, corrector, evidence):
    """Return the true, original and corrected label of each novel image and seed."""
    sql = "FROM {} WHERE run_id = ? AND dataset = ? AND scope = 'novel'"
    images, flips = (
        database.run_query(run.workspace, sql.format(table), [run.id, dataset]).to_pylist()
        for table in ("predictions", "flips")
    )
    flips = filter_rows(flips, corrector=corrector, evidence=evidence) if flips else images
    flipped = {(row["seed"], row["path"]): row["label"] for row in flips}
    return [
        (row["true_label"], row["original_label"], flipped.get((row["seed"], row["path"]), row["original_label"]))
        for row in images
    ]


@pytest.mark.parametrize(
    ("run_id", "dataset", "corrector", "evidence"),
    [
        ("plain", "animals", "nerp", "pool"),
        ("plain", "missing", "pool", "pool"),
        ("plain", "missing", "nerp", "base"),
        ("old", "old", "nerp", "fixed"),
    ],
)
def test_gains_pairs_and_recalls_match_reference_counts(load_run, run_id, dataset, corrector, evidence):
    run = load_run(run_id)
    images = read_novel_labels(run, dataset, corrector, evidence)
    before, after = (Counter((image[0], image[column]) for image in images) for column in (1, 2))
    conditions = {"dataset": dataset, "scope": "novel", "corrector": corrector, "evidence": evidence}

    (gain,) = filter_rows(run.get_rows("gains"), **conditions)
    fixed = sum(true == corrected != original for true, original, corrected in images)
    broken = sum(true == original != corrected for true, original, corrected in images)
    assert (gain["fixed"], gain["broken"]) == pytest.approx((fixed / 3, broken / 3))
    assert gain["gain"] == pytest.approx(100 * (fixed - broken) / len(images))
    if run_id == "old":
        assert gain["gain_low"] is None
    else:
        assert gain["gain_low"] + gain["gain_high"] == pytest.approx(2 * gain["gain"])

    pairs = filter_rows(run.get_rows("pairs"), **conditions)
    asymmetries = sorted((n - before[b, a] for (a, b), n in before.items() if n > before[b, a]), reverse=True)
    assert [3 * (row["a_as_b_before"] - row["b_as_a_before"]) for row in pairs] == pytest.approx(asymmetries[:12])
    for row in pairs:
        a, b = row["class_a"], row["class_b"]
        assert (3 * row["a_as_b_after"], 3 * row["b_as_a_after"]) == pytest.approx((after[a, b], after[b, a]))

    classes = filter_rows(run.get_rows("classes"), **conditions)
    assert [row["class_name"] for row in classes] == CLASS_NAMES[6:]
    for row in classes:
        name = row["class_name"]
        assert row["recall"] == pytest.approx(100 * after[name, name] / 60)
        assert row["predicted"] == pytest.approx(sum(corrected == name for _, _, corrected in images) / 3)


def test_results_match_dataset_summary(load_run):
    run = load_run("plain")
    rows = filter_rows(run.get_rows("results"), dataset="animals")
    assert [(row["evidence"], row["corrector"]) for row in rows] == [
        *[("none", "none"), ("none", "blend"), ("base", "nerp"), ("pool", "nerp"), ("pool", "pool")],
        *[("novel-val", "nerp"), ("test-pool", "nerp")],
    ]
    assert [row["note"] for row in rows] == [None] * 7
    summary = database.run_query(run.workspace, "FROM dataset_summary WHERE dataset = 'animals'").to_pylist()
    for row in rows:
        (expected,) = filter_rows(summary, corrector=row["corrector"], evidence=row["evidence"])
        assert row["hm"] == pytest.approx(expected["hm"])


def test_mean_requires_method_on_every_dataset(workspace):
    run = SyntheticRun(workspace, "uneven").add_dataset("a", CLASS_NAMES).add_dataset("b", CLASS_NAMES)
    run.methods = {("blend", "none"): (0.1, 0)}
    run.add_dataset("c", CLASS_NAMES).write_records()
    rows = RecordedRun(workspace).get_rows("results")
    assert [row["corrector"] for row in filter_rows(rows, dataset="mean of 3")] == ["none", "blend"]
    *datasets, mean = filter_rows(rows, corrector="blend")
    assert mean["novel"] == pytest.approx(np.mean([row["novel"] for row in datasets]))


def test_payload_uses_recorded_graph_version(workspace):
    classes = sorted([*(name.upper() for name in CLASS_NAMES), "YAK"])
    answers = [Answer(class_name="OWL", named=["HEN", "ANT", "YAK"])]
    versions.commit_graph(workspace, Graph(name="mine", classes=classes, source="imported", answers=answers))
    SyntheticRun(workspace, "named", graph="mine").add_dataset("animals", CLASS_NAMES, seeds=[1]).write_records()
    versions.edit_edge(workspace, "mine", "ban", "OWL", "HEN")

    run = RecordedRun(workspace)
    (novel,) = filter_rows(build_report_payload(run)["scopes"], scope="novel")
    assert [[novel["class_name"][end] for end in edge] for edge in novel["graph"]["edges"]] == [["hen", "owl"]]
    assert filter_rows(run.get_rows("results"), corrector="nerp")[0]["note"] == "graph changed since"
