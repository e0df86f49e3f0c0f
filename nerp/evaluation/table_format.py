"""Format a report's rows as a results table for the terminal, Markdown, LaTeX or CSV."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nerp.evaluation.summary import Report
from nerp.utils.formatting import CONTROL_CHARACTERS, TABLE_FORMATTERS, FormattedNumber, format_plain_text

Row = Mapping[str, Any]

PAPER_CORRECTORS = ("none", "nerp")
METRIC_HEADERS = {"base": "Base", "novel": "Novel", "hm": "HM", "accuracy": "Accuracy"}


def format_results_table(rows: Sequence[Row], output_format: str, *, all_correctors: bool = False) -> Iterator[str]:
    """Return the lines of `rows` in `output_format`: `table`, `markdown`, `latex`, or `csv` (one number per column)."""
    rows = [row for row in rows if all_correctors or row["corrector"] in PAPER_CORRECTORS]
    if not rows:
        return iter(())
    if output_format == "csv":
        columns = [name for name in rows[0] if name != "run_ids"]
        return TABLE_FORMATTERS["csv"](columns, ([row[name] for name in columns] for row in rows))

    is_terminal = output_format == "table"
    varying_columns = [name for name in ("protocol", "run", "seeds") if len({row[name] for row in rows}) > 1]
    formatted_rows = [
        _format_cells(row, varying_columns, show_accuracy=all_correctors, show_interval=is_terminal) for row in rows
    ]
    columns = [name for name in ChainMap(*formatted_rows) if any(cells.get(name) for cells in formatted_rows)]
    formatter = format_plain_text if is_terminal else TABLE_FORMATTERS[output_format]
    return formatter(columns, ([cells.get(name) for name in columns] for cells in formatted_rows))


def format_legend(rows: Sequence[Row]) -> str:
    seed_counts = {row["seeds"] for row in rows}
    seeds = "the seeds" if len(seed_counts) > 1 else f"{min(seed_counts)} seeds"
    aggregation = "from one seed" if seed_counts == {1} else f"mean ± sd over {seeds}"
    return f"Accuracy in percent, {aggregation}. Δ is the change from the uncorrected model."


def format_report(report: Report, *, all_correctors: bool = False) -> Iterator[str]:
    """Yield the lines of `report` that `nerp run` prints when it finishes."""
    if report.rows:
        yield from format_results_table(report.rows, "table", all_correctors=all_correctors)
        hint = [] if all_correctors else ["`nerp table --all` adds blend and the pool head."]
        for line in ("", format_legend(report.rows), *report.notes, *hint, report.work_summary):
            yield line.translate(CONTROL_CHARACTERS)
    yield f"Run {report.run_id} is stored in {report.database}"


def _format_cells(
    row: Row, varying_columns: Sequence[str], *, show_accuracy: bool, show_interval: bool
) -> dict[str, object]:
    """Return the cells of `row` by header. With novel classes, the overall accuracy requires `show_accuracy`."""
    has_novel = row["novel"] is not None
    is_visible = {name: row[name] is not None for name in METRIC_HEADERS}
    is_visible["accuracy"] = show_accuracy or not has_novel
    cells = {"Dataset": row["dataset"], "Method": row["method"]}
    cells |= {name.title(): row[name] for name in varying_columns}
    for name, header in METRIC_HEADERS.items():
        deviation = "" if row[f"{name}_sd"] is None else f" ± {row[f'{name}_sd']:.2f}"
        cells[header] = FormattedNumber(f"{row[name]:.2f}{deviation}") if is_visible[name] else None
    for name, header in METRIC_HEADERS.items():
        change = row[f"{name}_change"]
        cells[f"Δ {header}"] = FormattedNumber(f"{change:+z.2f}") if is_visible[name] and change is not None else None
    bounds = row["change_low"], row["change_high"]
    interval = FormattedNumber("{:+z.1f} to {:+z.1f}".format(*bounds)) if show_interval and None not in bounds else None
    cells[f"95% for Δ {'Novel' if has_novel else 'Accuracy'}"] = interval
    cells["Skipped"] = row["skipped"] or None
    return cells
