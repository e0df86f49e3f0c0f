"""Data goes to standard output, and progress to standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from nerp.utils.formatting import CONTROL_CHARACTERS, TABLE_FORMATTERS, find_numeric_columns, format_cell

if TYPE_CHECKING:
    import pyarrow as pa

    from nerp.graph.graph import GraphChange

QueryFormat = Literal["table", "csv", "jsonl", "markdown", "latex"]

MAX_TABLE_ROWS = 1000


class ProgressSafeHandler(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(record.getMessage().translate(CONTROL_CHARACTERS), file=sys.stderr)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, is_numeric in zip(columns, find_numeric_columns(columns, rows), strict=True):
        table.add_column(Text(name), justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_cell(value).translate(CONTROL_CHARACTERS)) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_graph_change(change: "GraphChange") -> None:
    for heading, items in change.compute_differences().items():
        print(f"{heading}:")
        for item in items:
            print(f"  {item.translate(CONTROL_CHARACTERS)}")


def print_query_result(table: "pa.Table", output_format: QueryFormat) -> None:
    if output_format == "table":
        print_table(table.column_names, _iter_rows(table.slice(0, MAX_TABLE_ROWS)))
        if len(table) > MAX_TABLE_ROWS:
            print(f"{MAX_TABLE_ROWS:,} of {len(table):,} rows; --format csv prints all.", file=sys.stderr)
    elif output_format in TABLE_FORMATTERS:
        lines = TABLE_FORMATTERS[output_format](table.column_names, _iter_rows(table))
        sys.stdout.writelines(f"{line}\n" for line in lines)
    else:
        for row in _iter_rows(table):
            print(json.dumps(dict(zip(table.column_names, row, strict=True)), default=str, ensure_ascii=False))


def _iter_rows(table: "pa.Table") -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches():
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
