"""Build the JSON payload for the page's scripts. Long tables are column-oriented, which is much smaller."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from nerp.data.classes.names import NameIndex
from nerp.report import SUFFIXES, prior_correlation
from nerp.report.recorded_run import EVIDENCE_DESCRIPTIONS, RecordedRun, format_table
from nerp.report.thumbnails import attach_thumbnails

Row = dict[str, Any]

SCOPE_KEYS = ("dataset", "tuner", "scope")
METHOD_KEYS = (*SCOPE_KEYS, "corrector", "evidence")
CALIBRATION_KEYS = (*SCOPE_KEYS, "evidence", "seed")
MAX_DOWNLOAD_ROWS = 3000


def build_report_payload(run: RecordedRun) -> Row:
    def get_rows(name: str, digits: int = 9) -> list[Row]:
        return _round_floats(run.get_table(name), digits).to_pylist()

    return {
        "evidence": EVIDENCE_DESCRIPTIONS,
        "default_prior_type": run.options.get("prior"),
        "results": get_rows("results"),
        "gains": get_rows("gains"),
        "seeds": get_rows("seeds"),
        "calibrations": get_rows("calibrations"),
        "scopes": list(_iter_scopes(run)),
        "recalls": _group_rows(run.get_table("classes").select([*METHOD_KEYS, "recall"]), METHOD_KEYS, digits=3),
        "pairs": _group_rows(run.get_table("pairs"), METHOD_KEYS, digits=1),
        "diagnostics": _group_rows(run.get_table("diagnostics"), SCOPE_KEYS, digits=4),
        "logit_variances": get_rows("logit_variances", digits=3),
        "maps": _group_rows(run.get_table("maps"), (*SCOPE_KEYS, "seed", "rank", "class_a", "class_b"), digits=3),
        "map_flips": _group_rows(run.get_table("map_flips"), (*METHOD_KEYS, "rank"), digits=0),
        "surfaces": _group_rows(run.get_table("surfaces"), CALIBRATION_KEYS, digits=2),
        "kept_edges": _group_rows(run.get_table("kept_edges"), CALIBRATION_KEYS, digits=2),
        **attach_thumbnails(get_rows("examples", digits=2), run.workspace.cache),
    }


def build_download_payload(run: RecordedRun) -> Row:
    downloads = {}
    for name in run.exportable_tables:
        table = run.get_table(name)
        if len(table) <= MAX_DOWNLOAD_ROWS:
            downloads[name] = {output_format: format_table(table, output_format) for output_format in SUFFIXES}
    return {"run": run.id, "suffixes": SUFFIXES, "downloads": downloads}


def _iter_scopes(run: RecordedRun) -> Iterator[Row]:
    """Yield each scope of `run` with its classes, priors, graph and the uncorrected model's prediction counts."""
    uncorrected = run.get_table("classes").filter(pc.field("corrector") == "none")
    counts_by_scope = _group_rows(uncorrected.drop_columns(["corrector", "evidence"]), SCOPE_KEYS, digits=3)
    priors_by_scope = _group_rows(run.get_table("priors"), SCOPE_KEYS, digits=3)
    graphs = {(row["dataset"], row["scope"] or row["name"]): row for row in run.get_rows("graphs")}
    for counts, priors in zip(counts_by_scope, priors_by_scope, strict=True):
        dataset = counts["dataset"]
        scope = counts["scope"]
        graph_name = run.options.get("graph") or f"{dataset}/{scope}"  # runs up to 0.2.0 do not record a graph's scope
        graph = graphs.get((dataset, scope)) or graphs.get((dataset, graph_name))
        yield {
            **counts,
            **priors,
            "regressions": prior_correlation.fit_prior_regressions(priors, counts["images"], counts["predicted"]),
            "graph": graph and _extract_subgraph(graph, counts["class_name"]),
        }


def _extract_subgraph(graph: Row, names: Sequence[str]) -> Row:
    """Restrict `graph` to the classes `names`, with edges as indices into `names`. Names match after normalization."""
    graph_classes = NameIndex(graph["classes"])
    indices = {graph_classes.find_name(name): index for index, name in enumerate(names)}
    edges = [(indices[a], indices[b]) for a, b in graph["edges"] if a in indices and b in indices]
    return {key: graph[key] for key in ("name", "version", "source", "model")} | {"edges": edges}


def _group_rows(table: pa.Table, keys: Sequence[str], *, digits: int) -> list[Row]:
    """Group `table` by `keys`, collecting every other column into a list."""
    value_columns = [name for name in table.column_names if name not in keys]
    groups = _round_floats(table, digits).group_by(keys, use_threads=False)  # a single thread preserves the order
    grouped = groups.aggregate([(name, "list") for name in value_columns])
    return grouped.rename_columns({f"{name}_list": name for name in value_columns}).to_pylist()


def _round_floats(table: pa.Table, digits: int) -> pa.Table:
    """Round the floats of `table` to `digits`, and replace non-finite values, which JSON cannot encode, by null."""
    columns = [
        pc.if_else(pc.is_finite(column), pc.round(column, digits), None)
        if pa.types.is_floating(column.type)
        else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)
