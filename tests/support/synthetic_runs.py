"""Record runs with random labels and no model. As a script, it records a large run in the workspace `sys.argv[1]`."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from nerp.classifier.classifier import Prediction
from nerp.classifier.evaluation_set import open_evaluation_set
from nerp.classifier.evaluation_tables import build_evaluation_tables, exclude_training_images
from nerp.evaluation.recorder import RunRecorder
from nerp.graph import versions
from nerp.graph.graph import Answer, Graph
from nerp.store import records
from nerp.store.workspace import Workspace

# The fraction of errors that each corrector fixes, and of correct predictions that it breaks. NeRP declines on `base`.
METHODS = {
    ("blend", "none"): (0.1, 0.02),
    ("nerp", "base"): (0, 0),
    ("nerp", "pool"): (0.3, 0.02),
    ("pool", "pool"): (0.5, 0.03),
    ("nerp", "novel-val"): (0.2, 0.01),
    ("nerp", "test-pool"): (0.4, 0.01),
}

CLASS_NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "Sea or Lake", "River", "owl", "pig"]
UNSAFE_NAMES = [
    *("<script>", "a'b", "=1+1", "</script><script>window.attacked = 1</script>", "<!--", "{{ 7 * 7 }}"),
    *('<a href="#x">link</a>', "<b>bold</b>", "&lt;", "%{x} $x$", "__proto__", "<img src=x onerror=attacked=1>"),
]


class SyntheticRun:
    """Each odd class has a low prior, and is often predicted as the even class before it."""

    def __init__(self, workspace, run_id, *, protocol="base-to-novel", methods=METHODS, **options):
        self.workspace = workspace
        self.run_id = run_id
        self.protocol = protocol
        self.methods = methods
        self.options = options
        self.tables = defaultdict(list)
        self.random = np.random.default_rng(list(run_id.encode()))
        self.datasets = []

    def add_rows(self, table, **columns):
        """Append `columns` to `table`, broadcasting scalars to the length of the lists."""
        lists = {name: value for name, value in columns.items() if isinstance(value, list | np.ndarray | pa.Array)}
        count = len(next(iter(lists.values()), [None]))
        if count:
            repeated = {name: pa.repeat(value, count) for name, value in columns.items() if name not in lists}
            self.tables[table].append(pa.table(repeated | lists))

    def add_dataset(self, name, classes, *, per_class=20, seeds=(1, 2, 3), paths=None):
        half, count = len(classes) // 2, len(classes)
        scopes = {"base": (0, half), "novel": (half, count)} if self.protocol == "base-to-novel" else {}
        scopes["all"] = (0, count)
        paths = paths or [f"/missing/{name}/{index}.jpg" for index in range(count * per_class)]
        self.datasets.append(name)
        for scope, (start, stop) in scopes.items():
            self._add_graph(name, scope, classes[start:stop])
        for seed in seeds:
            run_key = {"dataset": name, "tuner": "coop", "seed": seed}
            scores = defaultdict(dict)
            for scope, (start, stop) in scopes.items():
                files = pa.array(paths[start * per_class : stop * per_class])
                for method, accuracy in self._add_scope(run_key | {"scope": scope}, classes[start:stop], start, files):
                    scores[method]["accuracy" if scope == "all" else scope] = accuracy
            for (corrector, evidence), metrics in scores.items():
                self.add_rows(
                    "scores", **run_key, corrector=corrector, evidence=evidence, **metrics, test_images=len(files)
                )
        return self

    def write_records(self, *, omitted_tables=(), **metadata):
        metadata = {"status": "completed", "partial": False, "graph_source": "embedding", "setup": "s"} | metadata
        self.add_rows(
            "runs",
            started_at=records.get_utc_now(),
            finished_at=records.get_utc_now(),
            protocol=self.protocol,
            backbone="ViT-B-16",
            device="cpu",
            precision="fp32",
            version="0",
            work="{}",
            suite=[self.datasets],
            options=json.dumps(self.options),
            **metadata,
        )
        records.write_run(
            self.workspace, self.run_id, {k: v for k, v in self.tables.items() if k not in omitted_tables}
        )
        return self

    def _add_graph(self, dataset, scope, names):
        if name := self.options.get("graph"):
            graph = versions.require_graph(self.workspace, name)
        else:
            steps = (1, 2, 7, 31)[: len(names) // 3]
            answers = [
                Answer(class_name=class_name, named=[names[(index + step) % len(names)] for step in steps])
                for index, class_name in enumerate(names)
            ]
            proposal = Graph(name=f"{dataset}/{scope}", classes=sorted(names), source="embedding", answers=answers)
            graph = versions.commit_graph(self.workspace, proposal).graph
        self.add_rows("graphs_used", dataset=dataset, name=graph.name, version=graph.version, digest=graph.digest)

    def _add_scope(self, scope_key, classes, start, paths):
        random, count, names = self.random, len(classes), pa.array(classes)
        labels = np.arange(count)
        text, image = random.normal(24, 0.3, count) - labels % 2, random.normal(20, 0.3, count)
        self.add_rows("priors", **scope_key, label=labels + start, class_name=names, text=text, image=image)

        true_labels = labels.repeat(len(paths) // count)
        original = np.where(
            random.random(len(true_labels)) < 0.1, random.integers(count, size=len(true_labels)), true_labels
        )
        original = np.where(random.random(len(true_labels)) < 0.4, true_labels - true_labels % 2, original)
        image_columns = {"path": paths, "true_label": names.take(true_labels), "original_label": names.take(original)}
        yield ("none", "none"), 100 * np.mean(original == true_labels)

        recorded_labels = original
        for (corrector, evidence), (fix_rate, break_rate) in self.methods.items():
            draws = random.random(len(true_labels))
            corrected = np.where((original != true_labels) & (draws < fix_rate), true_labels, original)
            corrected = np.where((original == true_labels) & (draws < break_rate), (true_labels + 1) % count, corrected)
            flipped = np.flatnonzero(corrected != original)
            method = scope_key | {"corrector": corrector, "evidence": evidence}
            fixed = int((corrected[flipped] == true_labels[flipped]).sum())
            self.add_rows(
                "changes",
                **method,
                images=len(true_labels),
                flips=len(flipped),
                fixed=fixed,
                broken=len(flipped) - fixed,
            )
            gap = pa.scalar(1.5 if corrector == "nerp" else None, pa.float64())
            rows = {name: column.take(flipped) for name, column in image_columns.items()}
            self.add_rows(
                "flips", **method, **rows, label=names.take(corrected[flipped]), margin=draws[flipped], prior_gap=gap
            )
            if corrector == "nerp":
                self._add_calibration(scope_key | {"evidence": evidence}, classes, declined=not fix_rate)
                recorded_labels = corrected if evidence in ("base", "fixed") else recorded_labels
            yield (corrector, evidence), 100 * np.mean(corrected == true_labels)
        self.add_rows("predictions", **scope_key, **image_columns, label=names.take(recorded_labels))

    def _add_calibration(self, scope_key, classes, *, declined):
        tau, delta = (grid.ravel() for grid in np.meshgrid(np.arange(-2, 3.1, 0.5), np.arange(0.25, 4.1, 0.25)))
        wins, losses = (np.sqrt(delta) * (4 - tau) * (2 if declined else 9)).round(), (delta * (4 - tau) ** 2).round()
        wins += 0.25 * (scope_key["evidence"] == "pool")  # expected counts
        self.add_rows("calibration_surface", **scope_key, tau=tau, delta=delta, wins=wins, losses=losses)
        if declined:
            self.add_rows("calibrations", **scope_key, tau=np.inf, delta=0.0, reason="No setting clearly gains.")
            return
        edge_count = min(len(classes) // 2, 40)
        thresholds = {"tau": 0.8, "delta": 1.4, "intercept": 0.1, "text_form": "plain", "image_form": "plain"}
        self.add_rows(
            "calibrations", **scope_key, **thresholds, edges=edge_count, wins=30, losses=9, reason="Wins exceed losses."
        )
        edges = {"from_class": classes[::2][:edge_count], "to_class": classes[1::2][:edge_count]}
        edges["source"] = ["evidence"] + ["embedding"] * (edge_count - 1)
        self.add_rows("calibration_edges", **scope_key, **edges, delta=1.4, wins=5.0, losses=1.0)


def record_first_release_run(workspace, run_id):
    """Record a run with only the tables and columns that release 0.1.0 wrote."""
    run = SyntheticRun(workspace, run_id, methods={("nerp", "fixed"): (0.3, 0.05)}).add_dataset("old", CLASS_NAMES)
    run.tables["calibrations"] = [
        table.select(["dataset", "tuner", "seed", "evidence", "tau", "delta", "intercept", "wins", "losses"])
        for table in run.tables["calibrations"][::3]
    ]
    return run.write_records(omitted_tables=("changes", "flips", "calibration_edges", "calibration_surface"))


def record_evaluation(workspace, path, labels, predict_label, *, model="model", fitted_on=(), classes=None):
    """Record an evaluation of a model whose label for a path is `predict_label(path)`. Return the run id."""

    def make_prediction(path):
        label = predict_label(Path(path))
        alternatives = tuple((other, 0.1) for other in labels if other != label)[:1]
        error = None if label else "not an image"
        fields = {"score": 0.75, "original_label": labels[0], "unknown": "outlier" in path, "error": error}
        return Prediction(path, label=label, alternatives=alternatives, **fields)

    data = open_evaluation_set(workspace, Path(path), labels, labels, classes)
    images = exclude_training_images(data, fitted_on)
    recorder = RunRecorder()
    metadata = {"model": model, "tuner": "zeroshot", "corrector": "pool"}
    recorder.add_tables(build_evaluation_tables(data, images, map(make_prediction, images.paths), labels, metadata))
    recorder.run_metadata |= {"protocol": "evaluate", "options": "{}", "backbone": f"backbone of {model}"}
    recorder.write_records(workspace, "completed")
    return recorder.run_id


def record_large_run(workspace, datasets=11, per_class=50):
    run = SyntheticRun(workspace, "large")
    for index in range(datasets):
        run.add_dataset(f"dataset_{index:02}", [f"class name {label}" for label in range(1000)], per_class=per_class)
    return run.write_records()


def record_sample_runs(directory):
    """Record one run of each shape in a workspace in `directory`, and return it. The latest with results is `plain`."""
    workspace = Workspace(directory / "work")
    paths = [str(directory / f"{index}.png") for index in range(len(CLASS_NAMES) * 20)]
    for path in paths:
        Image.new("RGB", (300, 200), "teal").save(path)

    record_first_release_run(workspace, "old")
    transfer = SyntheticRun(workspace, "transfer", protocol="cross-dataset", methods={("nerp", "pool"): (0.3, 0.02)})
    transfer.add_dataset("target", CLASS_NAMES)
    method = {"dataset": "target", "tuner": "coop", "corrector": "nerp", "evidence": "pool"}
    transfer.add_rows("scores", **method, seed=1, ablation="no-graph", accuracy=12.5)
    transfer.add_rows("scores", **method, seed=4, accuracy=30.0)
    transfer.write_records(source="imagenet")
    declined = SyntheticRun(workspace, "declined", methods={("nerp", "base"): (0, 0)})
    declined.add_dataset("pair", CLASS_NAMES[:2], seeds=[1]).write_records()

    unsafe = SyntheticRun(workspace, "unsafe", limit=20).add_dataset(UNSAFE_NAMES[0], UNSAFE_NAMES, seeds=[1])
    unsafe.add_rows("skipped_images", dataset=UNSAFE_NAMES[0], path=UNSAFE_NAMES, reason=UNSAFE_NAMES)
    unsafe.add_rows("leaked_images", dataset=UNSAFE_NAMES[0], test_path=UNSAFE_NAMES, training_path=UNSAFE_NAMES)
    unsafe.add_rows("failures", dataset="other", error=UNSAFE_NAMES[3])
    unsafe.write_records(status="failed", partial=True)

    SyntheticRun(workspace, "plain").add_dataset("animals", CLASS_NAMES, paths=paths).add_dataset(
        "missing", CLASS_NAMES
    ).write_records()
    SyntheticRun(workspace, "empty").write_records(status="failed")
    return workspace


if __name__ == "__main__":
    record_large_run(Workspace(Path(sys.argv[1])))
