"""Render the self-contained HTML page on which a user confirms or changes labels and saves them as a manifest."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from nerp.classifier.review.item import ReviewItem
from nerp.report.resources import create_environment, read_asset
from nerp.report.thumbnails import create_thumbnail
from nerp.utils.formatting import format_csv
from nerp.utils.hashing import fingerprint

PACKAGE = "nerp.classifier.review"
THUMBNAIL_SIZE = 160


def render_page(items: Sequence[ReviewItem], classes: Sequence[str], manifest_name: str) -> str:
    """Render the page for `items`. The browser downloads the decisions as the file `manifest_name`."""
    with ThreadPoolExecutor(4) as executor:
        thumbnails = list(executor.map(lambda item: create_thumbnail(item.file, THUMBNAIL_SIZE), items))
    # A current label can be kept even if the model has no such class.
    current_labels = [item.label for item in items if item.label is not None]
    labels = list(dict.fromkeys([*classes, *current_labels]))
    template = create_environment(PACKAGE).get_template("review.html")
    return template.render(
        cards=[{"index": index, "item": item, "thumbnail": thumbnails[index]} for index, item in enumerate(items)],
        label_indices={label: index for index, label in enumerate(labels)},
        manifest_name=manifest_name,
        thumbnail_size=THUMBNAIL_SIZE,
        payload={
            "id": fingerprint(items, classes, manifest_name),
            "manifestName": manifest_name,
            "labels": labels,
            "labelCells": _format_csv_cells(labels),
            "pathCells": _format_csv_cells([item.path for item in items]),
        },
        style=read_asset("report.css") + read_asset("review.css", PACKAGE),
        script=read_asset("review.js", PACKAGE),
    )


def _format_csv_cells(values: Sequence[str]) -> list[str]:
    """Escape each of `values` as a CSV cell, so that the page's script only concatenates them."""
    lines = list(format_csv([], ([value] for value in values)))
    return lines[1:]  # without the header
