"""The HTML report, and table exports."""

from typing import Literal

# The queries that can be exported. They are defined here so that `nerp --help` imports nothing heavy.
TableName = Literal[
    "results", "gains", "seeds", "ablations", "pairs", "classes", "diagnostics", "calibrations", "skipped", "leaked"
]
EvaluationTableName = Literal["results", "classes", "confusions", "mistakes", "skipped"]

SUFFIXES = {"markdown": ".md", "latex": ".tex", "csv": ".csv"}
