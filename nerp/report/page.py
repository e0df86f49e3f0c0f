"""Render the report as one self-contained HTML file, with inline scripts, data and thumbnails."""

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from nerp.report import evaluation_summary
from nerp.report.payload import build_download_payload, build_report_payload
from nerp.report.recorded_run import RecordedRun
from nerp.report.resources import create_environment, read_asset
from nerp.report.thumbnails import create_thumbnails
from nerp.utils.formatting import format_cell

# Concatenated in this order, after downloads.js, into one module.
RUN_SCRIPTS = (
    "dom.js",
    "rows.js",
    "format.js",
    "charts.js",
    "search.js",
    "accuracy.js",
    "bias.js",
    "diagnostics.js",
    "calibration.js",
    "ring.js",
    "graph.js",
    "flips.js",
    "main.js",
)
MAX_TABLE_ROWS = 200


def render_page(run: RecordedRun) -> str:
    return _render_evaluation_page(run) if run.is_evaluation else _render_run_page(run)


def _render_run_page(run: RecordedRun) -> str:
    variables = {
        "notices": list(_iter_notices(run)),
        "plotly": files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8"),
    }
    return _render_template("run.html", run, variables, payload=build_report_payload(run), scripts=RUN_SCRIPTS)


def _render_evaluation_page(run: RecordedRun) -> str:
    [result] = run.get_rows("results")
    mistakes = run.get_table("mistakes").slice(0, MAX_TABLE_ROWS).to_pylist()
    thumbnails = create_thumbnails([row["path"] for row in mistakes], run.workspace.cache)
    variables = {
        "result": result,
        "headline": evaluation_summary.format_headline(result),
        "metrics": list(evaluation_summary.list_metrics(result)),
        "notices": list(evaluation_summary.list_notices(result)),
        "mistakes": [row | {"thumbnail": thumbnail} for row, thumbnail in zip(mistakes, thumbnails, strict=True)],
    }
    return _render_template("evaluation.html", run, variables, payload={}, scripts=())


def _render_template(
    name: str, run: RecordedRun, variables: dict[str, Any], *, payload: dict[str, Any], scripts: Sequence[str]
) -> str:
    environment = create_environment()
    environment.filters["format_cell"] = format_cell
    payload = payload | build_download_payload(run)
    return environment.get_template(name).render(
        variables,
        run=run,
        max_rows=MAX_TABLE_ROWS,
        downloads=payload["downloads"],
        payload=htmlsafe_json_dumps(payload, json.dumps, separators=(",", ":"), allow_nan=False),
        style=read_asset("report.css"),
        script="\n".join(read_asset(script) for script in ("downloads.js", *scripts)),
    )


def _iter_notices(run: RecordedRun) -> Iterator[str]:
    """Yield the warnings that affect how the results of `run` should be interpreted."""
    if run.metadata["status"] != "completed":
        yield f"This run is incomplete: its status is “{run.metadata['status']}”."
    yield from (row["error"] for row in run.get_rows("failures"))
    if run.metadata["partial"]:
        yield f"Partial: at most {run.options['limit']} test images per class."
    if any("graph changed" in (row["note"] or "") for row in run.get_rows("results")):
        yield "A graph has changed since this run. The report shows the version that the run used."
    if skipped_count := len(run.get_table("skipped")):
        yield f"Unreadable images skipped: {skipped_count:,}."
    if leaked_count := len(set(run.get_table("leaked")["test_path"].to_pylist())):
        yield f"Test images that are also in the training split: {leaked_count:,}."
