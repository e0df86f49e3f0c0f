"""Query the report tables of one recorded run. They are defined in assets/run.sql and assets/evaluation.sql."""

import json
import re
from typing import Any, get_args

import pyarrow as pa

from nerp.errors import NerpError, format_suggestion
from nerp.report import EvaluationTableName, TableName
from nerp.report.resources import read_asset
from nerp.store import database
from nerp.store.workspace import Workspace
from nerp.utils.formatting import TABLE_FORMATTERS

# The data that a corrector may be fitted on, in display order.
EVIDENCE_DESCRIPTIONS = {
    "none": "only the models and the class names",
    "base": "labelled images of base classes",
    "pool": "also unlabelled images, disjoint from the test set",
    "novel-val": "also the pool, and a few labelled images of novel classes",
    "test-pool": "the test images, without their labels",
    "fixed": "user-specified thresholds",
}


def _read_queries(file_name: str) -> dict[str, str]:
    parts = re.split(r"^-- name: (\w+)$", read_asset(file_name), flags=re.MULTILINE)  # a preamble, then name and SQL
    return dict(zip(parts[1::2], parts[2::2], strict=True))


RUN_QUERIES = _read_queries("run.sql")
EVALUATION_QUERIES = _read_queries("evaluation.sql")
LIST_RUNS_SQL = """
SELECT *, run_id IN (SELECT run_id FROM results UNION SELECT run_id FROM evaluations) AS has_results
FROM runs ORDER BY finished_at DESC
"""


class RecordedRun:
    """The run with the id `run_id`, or by default the latest run that has results."""

    def __init__(self, workspace: Workspace, run_id: str | None = None) -> None:
        runs = {row["run_id"]: row for row in database.run_query(workspace, LIST_RUNS_SQL).to_pylist()}
        run_id = run_id or next((name for name, row in runs.items() if row["has_results"]), None)
        if run_id is None:
            raise NerpError(
                f"No run in {workspace.root} has results; use `nerp run` or `nerp evaluate`, or set --workspace."
            )
        if run_id not in runs:
            raise NerpError(
                f'There is no run {run_id!r}{format_suggestion(run_id, runs)}; `nerp sql "FROM runs"` lists them.'
            )
        if not runs[run_id]["has_results"]:
            raise NerpError(f'The run {run_id} has no results; `nerp sql "FROM failures"` lists the errors.')
        self.workspace = workspace
        self.id = run_id
        self.metadata: dict[str, Any] = runs[run_id]
        self.options: dict[str, Any] = json.loads(self.metadata["options"])
        self.is_evaluation: bool = self.metadata["protocol"] == "evaluate"
        self.exportable_tables: tuple[str, ...] = get_args(EvaluationTableName if self.is_evaluation else TableName)
        self._tables: dict[str, pa.Table] = {}

    def get_table(self, name: str) -> pa.Table:
        if name not in self._tables:
            sql = EVALUATION_QUERIES[name] if self.is_evaluation else RUN_QUERIES["common"] + RUN_QUERIES[name]
            parameters = [self.id] if self.is_evaluation else [self.id, list(EVIDENCE_DESCRIPTIONS)]
            sql = sql.replace("$run", "$1").replace("$evidence", "$2")
            self._tables[name] = database.run_query(self.workspace, sql, parameters)
        return self._tables[name]

    def get_rows(self, name: str) -> list[dict[str, Any]]:
        return self.get_table(name).to_pylist()


def format_table(table: pa.Table, output_format: str) -> str:
    """Format `table` as Markdown, LaTeX or CSV, according to `output_format`. All-null columns are dropped."""
    columns = [name for name in table.column_names if not len(table) or table[name].null_count < len(table)]
    rows = zip(*(table[name].to_pylist() for name in columns), strict=True)
    return "".join(f"{line}\n" for line in TABLE_FORMATTERS[output_format](columns, rows))
