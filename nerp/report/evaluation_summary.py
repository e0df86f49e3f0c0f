"""Format a row of the table `evaluations` for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from nerp.errors import format_truncated_list


def list_metrics(row: Mapping[str, Any]) -> Iterator[tuple[str, float, str]]:
    """Yield the name, the value in percent and the definition of each metric in `row`."""
    yield "accuracy", row["accuracy"], "95% interval {accuracy_low:.1f} to {accuracy_high:.1f}".format(**row)
    yield "before correction", row["original_accuracy"], "accuracy of the uncorrected model"
    yield "balanced accuracy", row["balanced_accuracy"], "the mean per-class recall"
    if row["top_k"] > 1:
        yield f"top-{row['top_k']} accuracy", row["top_k_accuracy"], f"the true class is in the top {row['top_k']}"
    yield "calibration error", row["calibration_error"], "the mean gap between score and accuracy"
    yield "flagged unknown", row["unknown"], "these are still scored by their predicted label"


def format_headline(row: Mapping[str, Any]) -> str:
    source = f"the test split of {row['data']}" if row["split"] == "test" else row["data"]
    return f"Scored {row['images']:,} {'image' if row['images'] == 1 else 'images'} of {source}."


def list_notices(row: Mapping[str, Any]) -> Iterator[str]:
    """Yield the warnings that affect how the metrics in `row` should be interpreted."""
    if row["fitted_on"] is None:
        yield "The model does not record its labelled images, so any among these inflate its accuracy; fit it again."
    elif row["fitted_on"]:
        yield f"Images excluded because the model was fitted on them with their labels: {row['fitted_on']:,}."
    if row["unlisted"]:
        yield (
            f"Images excluded because the model does not have their class: {row['unlisted']:,}, "
            f"of {format_truncated_list(row['unlisted_classes'])}. "
            f"It flags {row['unlisted_unknown']:.0f}% of them as unknown."
        )
    if row["unreadable"]:
        yield f"Unreadable images skipped: {row['unreadable']:,}."
