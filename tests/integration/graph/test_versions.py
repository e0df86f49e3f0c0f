from pathlib import Path

import pytest

from nerp.errors import NerpError
from nerp.graph import versions
from nerp.store import database
from support import fakes
from support.system import query_rows

FLIP_ALL_THRESHOLDS = {"tau": -50.0, "delta": 50.0}


def test_embedding_graph_is_symmetric_without_self_loops(refresh, workspace):
    refresh(fakes.CLASSES, neighbours=2)
    edges = set(query_rows(workspace.root, "SELECT class_a, class_b, source FROM graph_edges"))
    assert edges == {(b, a, "embedding") for a, b, _ in edges if a != b}
    assert all(sum(a == name for a, _, _ in edges) >= 2 for name in fakes.CLASSES)


def test_pins_and_bans_persist_across_refreshes(refresh, workspace):
    graph = refresh(fakes.CLASSES, neighbours=1).graph
    banned = graph.edges[0]
    pinned = next(("ant", other) for other in fakes.CLASSES[1:] if ("ant", other) not in graph.edges)
    versions.edit_edge(workspace, "g", "ban", *banned[::-1])
    versions.edit_edge(workspace, "g", "pin", *pinned)

    assert pinned not in refresh(fakes.CLASSES[1:]).graph.edges
    assert set(refresh(fakes.CLASSES).graph.edges) == {*graph.edges, pinned} - {banned}
    versions.edit_edge(workspace, "g", "clear", *banned)
    assert versions.edit_edge(workspace, "g", "clear", *pinned).graph.edges == graph.edges
    with pytest.raises(NerpError, match="did you mean 'cat'"):
        versions.edit_edge(workspace, "g", "pin", "ant", "catt")


def test_named_graph_change_recomputes_only_downstream_stages(run, refresh, animals, workspace):
    Path("pairs.csv").write_text("ant,bee\n")
    refresh([name.upper() for name in fakes.CLASSES], pairs="pairs.csv")
    first = run(animals, graph="g", **FLIP_ALL_THRESHOLDS)
    assert first.rows("DISTINCT graph_source", "results") == [("imported",)]
    assert first.rows("count(*)", "predictions", "scope = 'novel' AND label <> original_label") == [(0,)]

    Path("pairs.csv").write_text("ant,bee\ndog,eel\neel,fox\n")
    refresh()
    assert first.rows("corrector", "results", "stale") == [("nerp",)]
    second = run(animals, graph="g", **FLIP_ALL_THRESHOLDS)
    assert second.model_work == {}
    assert second.rows("count(*)", "predictions", "scope = 'novel' AND label <> original_label") == [(12,)]
    assert second.rows("DISTINCT stale", "results") == [(False,)]


def test_dataset_graph_ban_persists_across_runs(run, animals, workspace):
    run(animals)
    versions.edit_edge(workspace, "animals/novel", "ban", "dog", "eel")
    run(animals)
    sql = "SELECT class_b FROM graph_edges WHERE name = 'animals/novel' AND class_a = 'dog'"
    assert database.run_query(workspace, sql).to_pylist() == [{"class_b": "fox"}]


def test_named_graph_must_cover_dataset(run, refresh, animals):
    refresh(fakes.CLASSES[:5])
    with pytest.raises(NerpError, match="has no class 'fox'"):
        run(animals, graph="g")
