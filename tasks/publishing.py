"""Publish results: to DuckDB, and as artifacts in Prefect's UI."""

from collections.abc import Iterable, Sequence

from nerp.backbones.spec import Backbone
from nerp.classifier.corrector_selection import FitResult
from nerp.classifier.serialization import SavedModel, write_model
from nerp.data.file_listing import escape_path
from nerp.evaluation.recorder import RunRecorder
from nerp.evaluation.summary import Report, load_run_report
from nerp.evaluation.table_format import format_results_table
from nerp.graph.graph import GraphChange
from nerp.pipeline.context import RunContext
from nerp.store import database
from nerp.tasks.caching import is_in_flow_run, task
from nerp.utils.formatting import escape_markdown

MAX_LISTED_CHANGES = 200


@task
def publish_run(context: RunContext, recorder: RunRecorder, backbone: Backbone) -> Report:
    recorder.publish(context, backbone)
    report = load_run_report(context.workspace, [recorder.run_id])
    table = "\n".join(format_results_table(report.rows, "markdown", all_correctors=True)) or "No results."
    notes = [*report.notes, *recorder.failures, report.work_summary, f"Run {report.run_id}"]
    _create_artifact([table, *map(escape_markdown, notes)], "nerp-results", "Accuracy in percent")
    return report


@task
def publish_model(
    context: RunContext, recorder: RunRecorder, backbone: Backbone, model: SavedModel, result: FitResult
) -> None:
    write_model(result.model_directory, model)
    recorder.publish(context, backbone)
    notes = [*result.notes, f"The model is in {result.model_directory.resolve()}"]
    _create_artifact(map(escape_markdown, notes), "nerp-model", "The fitted model")


@task
def publish_graphs(context: RunContext, changes: Sequence[GraphChange]) -> None:
    database.refresh_snapshot(context.workspace)
    paragraphs = []
    for change in changes:
        paragraphs.append(f"### {escape_markdown(change.format_summary())}")
        for heading, items in change.compute_differences().items():
            paragraphs.append(f"{heading} ({len(items)}):")
            paragraphs.append("\n".join(f"- {escape_markdown(item)}" for item in items[:MAX_LISTED_CHANGES]))
    if paragraphs:
        _create_artifact(paragraphs, "nerp-graphs", "Graph changes")


def _create_artifact(paragraphs: Iterable[str], key: str, description: str) -> None:
    if is_in_flow_run():
        from prefect.artifacts import create_markdown_artifact

        create_markdown_artifact(escape_path("\n\n".join(paragraphs)), key=key, description=description)
