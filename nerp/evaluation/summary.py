"""The paper's results table for one or more runs, with the notes that qualify it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from nerp.errors import NerpError, format_suggestion
from nerp.store import database
from nerp.store.workspace import Workspace

TABLE_SQL = files("nerp.evaluation").joinpath("table.sql").read_text()
RUNS_SQL = "SELECT run_id, name FROM runs WHERE protocol NOT IN ('fit', 'evaluate') ORDER BY finished_at"
RUN_METADATA_SQL = """
WITH main_calibrations AS (FROM calibrations WHERE ablation IS NULL)
SELECT *,
    (SELECT list(DISTINCT graph_source ORDER BY graph_source) FROM results WHERE run_id = runs.run_id) AS graph_sources,
    (SELECT bool_or(stale) FROM results WHERE run_id = runs.run_id) AS stale,
    (SELECT count(DISTINCT path) FROM skipped_images WHERE run_id = runs.run_id) AS skipped_count,
    (SELECT count(*) FROM leaked_images WHERE run_id = runs.run_id) AS leaked_count,
    (SELECT count(*) FROM main_calibrations WHERE run_id = runs.run_id) AS calibration_count,
    (SELECT count(*) FROM main_calibrations WHERE run_id = runs.run_id AND isinf(tau)) AS declined_count,
    (SELECT count(*) FROM main_calibrations
     WHERE run_id = runs.run_id AND edges > 0 AND edges_blocked = 0) AS ungated_count,
    (SELECT list(outlying_seeds ORDER BY dataset, seed) FROM outlying_seeds
     WHERE run_id = runs.run_id AND corrector = 'none') AS outliers,
    (SELECT list(DISTINCT error ORDER BY error) FROM failures WHERE run_id = runs.run_id) AS failures
FROM runs WHERE list_contains($1, run_id) ORDER BY finished_at
"""


@dataclass(frozen=True)
class Report:
    run_id: str  # of the latest run in the report
    rows: list[dict[str, Any]]  # for every corrector: means over seeds in percent, and their changes in points
    notes: list[str]
    failures: list[str]
    work_summary: str
    database: Path


class RunFailedError(NerpError):
    """Part of a run failed. `report` contains the results of the jobs that succeeded."""

    def __init__(self, failures: Sequence[str], report: Report) -> None:
        super().__init__("\n".join(failures))
        self.report = report


def load_run_report(workspace: Workspace, names: Sequence[str]) -> Report:
    """Return the report of the runs whose name or id is in `names`, or of the latest run if `names` is empty."""
    runs = database.run_query(workspace, RUNS_SQL).to_pylist()
    if not runs:
        raise NerpError(f"There is no run in {workspace.root}; start one with `nerp run`, or set --workspace.")
    run_ids_by_name = {}
    for name in names or [runs[-1]["run_id"]]:
        run_ids_by_name[name] = [run["run_id"] for run in runs if name in run.values()]
        if not run_ids_by_name[name]:
            hint = format_suggestion(name, {value for run in runs for value in run.values() if value})
            raise NerpError(f'There is no run {name!r}{hint}; `nerp sql "FROM runs"` lists them.')
    return _build_report(workspace, run_ids_by_name)


def _build_report(workspace: Workspace, run_ids_by_name: Mapping[str, Sequence[str]]) -> Report:
    """Query the report of `run_ids_by_name`, whose values are in chronological order."""
    selection = [{"run": name, "run_id": run_id} for name, run_ids in run_ids_by_name.items() for run_id in run_ids]
    rows = database.run_query(workspace, TABLE_SQL, [selection]).to_pylist()
    displayed_ids = {run_id for row in rows for run_id in row["run_ids"]}
    latest_ids = {run_ids[-1] for run_ids in run_ids_by_name.values()}
    runs = database.run_query(workspace, RUN_METADATA_SQL, [list(displayed_ids | latest_ids)]).to_pylist()

    notes = []
    failures = []
    for name, run_ids in run_ids_by_name.items():
        prefix = f"{name}: " if len(run_ids_by_name) > 1 else ""
        for run in runs:
            if run["run_id"] not in run_ids:
                continue
            if run["run_id"] in displayed_ids:
                notes += [prefix + message for message in _iter_notes(run)]
            if run["run_id"] in latest_ids:
                messages = ["The run was interrupted."] if run["status"] == "interrupted" else run["failures"] or []
                failures += [prefix + message for message in messages]
    work_summary = describe_work(json.loads(runs[-1]["work"] or "{}"))
    return Report(runs[-1]["run_id"], rows, list(dict.fromkeys(notes)), failures, work_summary, workspace.database)


def _iter_notes(run: Mapping[str, Any]) -> Iterator[str]:
    protocol = run["protocol"] + (f" from {run['source']}" if run["source"] else "")
    sources = " and ".join(filter(None, run["graph_sources"]))
    yield f"{protocol}, {run['backbone']} on {run['device']} in {run['precision']}, graph source {sources}."
    if run["partial"]:
        yield f"Partial: at most {json.loads(run['options'])['limit']} test images per class."
    if run["stale"]:
        yield "Stale: a graph has changed since NeRP used it; run again."
    if run["declined_count"]:
        cases = f"{run['declined_count']} of {run['calibration_count']} calibrations"
        yield f"NeRP declines to flip in {cases}; see the table calibrations for the reasons."
    if run["ungated_count"]:
        accepted_count = run["calibration_count"] - run["declined_count"]
        cases = f"{run['ungated_count']} of the {accepted_count} calibrations in which NeRP flips"
        yield f"The prior gate blocks no edge in {cases}, so the prior has no effect there."
    for outlier in run["outliers"] or ():
        yield "Seed {seed} of {dataset} is an outlier: {figure:.1f} against {others:.1f}.".format(**outlier)
    if run["leaked_count"]:
        yield f"Test images that are also training images: {run['leaked_count']}; see the table leaked_images."
    if run["skipped_count"]:
        yield f"Unreadable images excluded: {run['skipped_count']}; see the table skipped_images."


def describe_work(work_counts: Mapping[str, int]) -> str:
    """Format `work_counts`, the number of uncached items of each type, as one sentence."""
    counts = ", ".join(f"{name}: {count:,}" for name, count in sorted(work_counts.items()))
    return f"Computed {counts}." if counts else "Computed nothing; everything was cached."
