"""The `nerp evaluate` command."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nerp.cli.flags import make_cli_option
from nerp.cli.output import print_table
from nerp.config.options import EncoderOptions, SavedModelOptions
from nerp.config.signatures import expand_options
from nerp.errors import NerpError
from nerp.report.evaluation_summary import format_headline, list_metrics, list_notices
from nerp.utils.formatting import CONTROL_CHARACTERS

if TYPE_CHECKING:
    from nerp.report.recorded_run import RecordedRun

app = typer.Typer()

MAX_PRINTED_ROWS = {"classes": 30, "confusions": 10}
COLUMN_HEADERS = {"class_name": "class", "true_label": "true class", "label": "predicted as"}


@app.command()
@expand_options(SavedModelOptions, make_cli_option)
def evaluate(
    model: Annotated[Path, typer.Argument(help="A model directory from `nerp fit`.")],
    labelled: Annotated[
        Path, typer.Argument(help="Labelled images, as for --train. If they have a test split, only that is used.")
    ],
    output_format: Annotated[Literal["table", "json"], typer.Option("--format", help="The output format.")] = "table",
    top_k: Annotated[
        int | None, typer.Option(min=1, help="The k of top-k accuracy. Default: 5, but less than the class count.")
    ] = None,
    classes: Annotated[Path | None, typer.Option(help="A class list that maps the data's labels to names.")] = None,
    features: Annotated[Path | None, typer.Option(help="The images' features from `nerp encode`.")] = None,
    **overrides: Any,
) -> None:
    """Evaluate a fitted model on labelled images, and record the result for `nerp report` and `nerp sql`."""
    options = EncoderOptions.load(**overrides)
    model = model.expanduser()
    labelled = labelled.expanduser()
    for path in (model, labelled, features):
        if path and not path.exists():
            raise NerpError(f"{path} does not exist.")
    from nerp.classifier.evaluation import evaluate_model

    run = evaluate_model(
        model,
        labelled,
        options,
        top_k=top_k,
        classes_file=classes,
        features_file=features,
        backbone=overrides.get("backbone"),
        pretrained=overrides.get("pretrained"),
    )
    if output_format == "json":
        _print_json(run)
    else:
        _print_tables(run)


def _print_json(run: "RecordedRun") -> None:
    [result] = run.get_rows("results")
    print(_format_summary(result), file=sys.stderr)
    tables = {name: run.get_rows(name) for name in MAX_PRINTED_ROWS}
    print(json.dumps({"run_id": run.id, **result, **tables}, indent=2))


def _print_tables(run: "RecordedRun") -> None:
    [result] = run.get_rows("results")
    print(_format_summary(result), end="\n\n")
    print_table(["", "%", ""], list_metrics(result))
    for name, max_rows in MAX_PRINTED_ROWS.items():
        rows = run.get_rows(name)
        if rows:
            headers = [COLUMN_HEADERS.get(column, column) for column in rows[0]]
            print()
            print_table(headers, (list(row.values()) for row in rows[:max_rows]))
        if len(rows) > max_rows:
            print(f"Showing the worst {max_rows} of {len(rows):,} {name}; --format json prints all.")
    print(f"\nRecorded as {run.id}; `nerp report` shows the misclassified images.")


def _format_summary(result: dict[str, Any]) -> str:
    lines = [format_headline(result), *list_notices(result)]
    return "\n".join(line.translate(CONTROL_CHARACTERS) for line in lines)
