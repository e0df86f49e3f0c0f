"""The commands that read results."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from nerp.cli import output
from nerp.cli.flags import make_cli_option
from nerp.cli.workspaces import open_existing_workspace
from nerp.config.options import Options
from nerp.config.signatures import expand_options
from nerp.errors import NerpError
from nerp.report import SUFFIXES, EvaluationTableName, TableName
from nerp.utils.formatting import CONTROL_CHARACTERS

TableFormat = Literal["table", "csv", "markdown", "latex"]
AnyTableName = Literal[TableName, EvaluationTableName]
ReportFormat = Literal["html", "markdown", "latex", "csv"]

FORMAT_BY_SUFFIX = {".html": "html"} | {suffix: output_format for output_format, suffix in SUFFIXES.items()}

app = typer.Typer()


@app.command("sql")
@expand_options(Options, make_cli_option)
def run_sql(
    query: Annotated[str, typer.Argument(help='Such as "FROM results" or "SHOW TABLES".')],
    output_format: Annotated[output.QueryFormat, typer.Option("--format", help="The output format.")] = "table",
    **overrides: Any,
) -> None:
    """Query the workspace's DuckDB."""
    from nerp.store import database

    workspace = open_existing_workspace(Options.load(**overrides))
    output.print_query_result(database.run_query(workspace, query), output_format)


@app.command("table")
@expand_options(Options, make_cli_option)
def print_results_table(
    extra_names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="As with --name.")] = None,
    name: Annotated[list[str] | None, typer.Option(help="Runs, by name or id. Default: the latest run.")] = None,
    all_correctors: Annotated[bool, typer.Option("--all", help="Add blend and the pool head.")] = False,
    output_format: Annotated[TableFormat, typer.Option("--format", help="The output format.")] = "table",
    **overrides: Any,
) -> None:
    """Print the paper's table: Base, Novel and HM for each dataset and method, and what each correction changed."""
    from nerp.evaluation.summary import load_run_report
    from nerp.evaluation.table_format import format_legend, format_results_table

    workspace = open_existing_workspace(Options.load(**overrides))
    report = load_run_report(workspace, (name or []) + (extra_names or []))
    if report.rows:
        print("\n".join(format_results_table(report.rows, output_format, all_correctors=all_correctors)))
        notes_stream = sys.stdout if output_format == "table" else sys.stderr
        for note in ("", format_legend(report.rows), *report.notes):
            print(note.translate(CONTROL_CHARACTERS), file=notes_stream)
    if report.failures:
        heading = "Part of this failed:" if report.rows else f"Run {report.run_id} failed:"
        raise NerpError("\n".join([heading, *report.failures]).translate(CONTROL_CHARACTERS))


@app.command("report")
@expand_options(Options, make_cli_option)
def write_report(
    run: Annotated[str | None, typer.Option(metavar="ID", help="Default: the latest run with results.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: WORKSPACE/reports/ID.html, or standard output for a table."),
    ] = None,
    requested_format: Annotated[
        ReportFormat | None, typer.Option("--format", help="Default: by the suffix of --out, or else html.")
    ] = None,
    table: Annotated[AnyTableName | None, typer.Option(help="Export this table instead. Default: results.")] = None,
    **overrides: Any,
) -> None:
    """Write the report of a run or an evaluation as one HTML file that opens offline, or export one of its tables."""
    from nerp.report.page import render_page
    from nerp.report.recorded_run import RecordedRun, format_table

    suffix_format = FORMAT_BY_SUFFIX.get(out.suffix.lower()) if out else None
    output_format = requested_format or suffix_format or ("markdown" if table else "html")
    if table and output_format == "html":
        raise NerpError("--table exports as markdown, latex or csv; the HTML page has every table.")
    recorded = RecordedRun(open_existing_workspace(Options.load(**overrides)), run)
    if table and table not in recorded.exportable_tables:
        raise NerpError(f"The run {recorded.id} has no table {table}, only {', '.join(recorded.exportable_tables)}.")
    if output_format == "html":
        text = render_page(recorded)
        out = out or recorded.workspace.root / "reports" / f"{recorded.id}.html"
    else:
        text = format_table(recorded.get_table(table or "results"), output_format)
    if out is None:
        print(text, end="")
        return
    out = out.expanduser()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8", newline="")
    print(out)
