"""Stream predictions to a file as CSV, JSON Lines or Parquet."""

import json
from collections.abc import Iterator
from dataclasses import fields
from itertools import chain, islice, zip_longest
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from nerp.classifier.classifier import Prediction
from nerp.utils.formatting import format_csv

FLOAT_COLUMNS = ("score", "margin", "prior_gap", "unknown_score")
ROW_GROUP_SIZE = 65_536


def write_predictions(predictions: Iterator[Prediction], output_format: str, file: IO[bytes], top_k: int = 1) -> None:
    """Write `predictions` to `file`. Alternatives become the columns label_2, score_2, and so on up to `top_k`."""
    schema = _build_schema(top_k)
    rows = (dict(zip_longest(schema.names, _flatten_prediction(prediction))) for prediction in predictions)
    if output_format == "parquet":
        with pq.ParquetWriter(file, schema) as writer:
            while row_group := list(islice(rows, ROW_GROUP_SIZE)):
                writer.write_table(pa.Table.from_pylist(row_group, schema))
        return
    if output_format == "csv":
        csv_rows = (row | {"unknown": json.dumps(row["unknown"])} for row in rows)  # `true`, as in JSON
        lines = format_csv(schema.names, (list(row.values()) for row in csv_rows))
    else:
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    for line in lines:
        file.write(line.encode() + b"\n")
        file.flush()


def _build_schema(top_k: int) -> pa.Schema:
    types = {field.name: pa.string() for field in fields(Prediction) if field.name != "alternatives"}
    types |= dict.fromkeys(FLOAT_COLUMNS, pa.float64())
    types["unknown"] = pa.bool_()
    for rank in range(2, top_k + 1):
        types[f"label_{rank}"] = pa.string()
        types[f"score_{rank}"] = pa.float64()
    return pa.schema(types)


def _flatten_prediction(prediction: Prediction) -> list[object]:
    values = [value for name, value in vars(prediction).items() if name != "alternatives"]
    return [*values, *chain.from_iterable(prediction.alternatives)]
