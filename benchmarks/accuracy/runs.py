"""Measure every corrector on EuroSAT, with zero-shot CLIP and CoOp, through the evaluation flow itself."""

import json

from benchmarks.accuracy.data import format_gain, print_table
from nerp.flows.evaluate import evaluate_datasets
from nerp.flows.execution.launch import run_flow
from nerp.flows.graphs import update_graphs
from nerp.store import database
from nerp.store.workspace import Workspace

DATASET, LIMIT = "EuroSAT", 100
METRICS = ("base", "novel", "accuracy")
MEANS_SQL = """
SELECT corrector, evidence, avg(base) AS base, avg(novel) AS novel, avg(accuracy) AS accuracy
FROM results WHERE run_id = ? GROUP BY ALL ORDER BY ALL
"""


def main(data):
    workspace = Workspace(data.workspace)
    rows = []
    answers = _import_answers_graph(data)
    for tuner in ("zeroshot", "coop"):
        embedded = _compute_mean_results(data, workspace, tuner=tuner, graph_source="embedding")
        answered = _compute_mean_results(data, workspace, tuner=tuner, graph=answers)
        before = embedded.pop(("none", "none"))
        rows.append((tuner, "uncorrected", "", *(f"{before[name]:.1f}" for name in METRICS)))
        for (corrector, evidence), after in embedded.items():
            graphs = [after, answered[corrector, evidence]] if corrector == "nerp" else [after]
            gains = (" / ".join(format_gain(result[name] - before[name]) for result in graphs) for name in METRICS)
            rows.append((tuner, corrector, evidence, *gains))
    print_table(
        "Gains; NeRP's on the embedding graph / the answers' graph", ("model", "corrector", "evidence", *METRICS), rows
    )


def _compute_mean_results(data, workspace, **settings):
    report = run_flow(
        evaluate_datasets,
        datasets=["eurosat"],
        limit=LIMIT,
        data_root=data.shared / "data",
        workspace=workspace.root,
        **settings,
    )
    return {
        (row["corrector"], row["evidence"]): row
        for row in database.run_query(workspace, MEANS_SQL, [report.run_id]).to_pylist()
    }


def _import_answers_graph(data):
    """Import the model-labelled answers of the dataset as a graph, and return its name."""
    dataset = data.open_dataset(DATASET)
    answers = json.loads((data.shared / "reference/confusable_answers.json").read_text())[dataset.name]
    name = f"{dataset.name}-answers"
    classes, pairs = (data.workspace / "benchmark" / f"{name}-{part}.json" for part in ("classes", "pairs"))
    classes.parent.mkdir(parents=True, exist_ok=True)
    classes.write_text(json.dumps(dataset.classes))
    pairs.write_text(json.dumps(answers["base"] | answers["novel"]))
    run_flow(update_graphs, name=name, classes_file=classes, pairs=pairs, workspace=data.workspace)
    return name
