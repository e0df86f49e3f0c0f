"""`refresh-graphs` on dataset graphs, and the isolation of one graph's failure."""

import json
import shutil
from pathlib import Path

import pytest

from nerp.errors import NerpError
from nerp.evaluation.summary import RunFailedError
from nerp.graph import versions
from support import fakes
from support.system import query_rows


def get_classes(workspace, name):
    return versions.require_graph(workspace, name).classes


def test_refresh_follows_class_list_and_marks_results_stale(run, refresh, animals, workspace):
    names = {name: name for name in fakes.CLASSES}
    Path("names.json").write_text(json.dumps(names))
    first_run = run(animals, classes="names.json", evidence="base", neighbours=1)
    assert [change.graph == change.previous for change in refresh()] == [True] * 3
    assert first_run.rows("count(*)", "results", "stale") == [(0,)]

    Path("names.json").write_text(json.dumps(names | {"fox": "vixen"}))
    changed = {change.graph.name for change in refresh() if change.compute_differences()}
    assert changed == {"animals/novel", "animals/all"}
    assert get_classes(workspace, "animals/novel") == ("dog", "eel", "vixen")
    assert first_run.rows("corrector", "results", "stale") == [("nerp",)]

    second_run = run(animals, classes="names.json", evidence="base", neighbours=1)
    assert second_run.rows("max(version)", "graphs_used") == [(2,)]


@pytest.mark.slow
def test_refresh_covers_standard_datasets_fits_and_pairs(run, fit, refresh, animals, workspace, monkeypatch):
    directory = fakes.create_standard_dataset(Path("data"), "dtd")
    Path("pairs.csv").write_text("dog,eel\n")
    run("dtd", pairs="pairs.csv", evidence="base")
    fit(train=animals, corrector="nerp")
    shutil.rmtree(directory)
    fakes.create_standard_dataset(Path("data"), "dtd", [*fakes.CLASSES, "yak", "zebra"])
    fakes.create_directory_dataset(animals, ["owl"])
    Path("pairs.csv").write_text("yak,zebra\n")

    monkeypatch.chdir(animals.parent / "data")
    refresh(workspace=workspace.root)
    assert versions.require_graph(workspace, f"dtd/novel from {animals.parent / 'pairs.csv'}").edges == [
        ("yak", "zebra")
    ]
    assert "owl" in get_classes(workspace, "animals/all")


@pytest.mark.slow
def test_refresh_isolates_graph_failures(run, refresh, animals, tmp_path, workspace, caplog):
    deleted_dataset = shutil.copytree(animals, tmp_path / "deleted")
    run(animals, deleted_dataset, evidence="base")
    refresh(fakes.CLASSES, name="a")
    refresh(fakes.CLASSES, name="b")
    shutil.rmtree(deleted_dataset)
    Path("a.json").unlink()
    Path("b.json").write_text(json.dumps([*fakes.CLASSES, "very long " * 19 + "漢" * 9]))
    fakes.create_directory_dataset(animals, ["漢" * 80, "zebra"])  # too long for the text tower
    with pytest.raises(NerpError, match=r"(?s)'a': .*a\.json.*'animals/all', 'animals/novel': The prompt"):
        refresh()
    assert get_classes(workspace, "animals/base") == ("ant", "bee", "cat", "dog")
    assert len(get_classes(workspace, "b")) == 7
    assert "Skipping the graph deleted/all" in caplog.text


def test_run_isolates_graph_failures(run, animals, tmp_path, workspace):
    long_name_dataset = fakes.create_directory_dataset(tmp_path / "long_names", ["漢" * 80, "yak"])
    with pytest.raises(RunFailedError, match="longer than the 77 tokens"):
        run(long_name_dataset, animals, evidence="base")
    assert query_rows(workspace.root, "SELECT DISTINCT dataset FROM results") == [("animals",)]
