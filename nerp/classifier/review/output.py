"""Write a review as a CSV file and an HTML page."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from nerp.classifier.review.item import ReviewItem
from nerp.classifier.review.page import render_page
from nerp.errors import NerpError
from nerp.utils.files import write_atomically
from nerp.utils.formatting import format_csv

COLUMNS = ("path", "label", "suggestion", "reason")


def write_review(items: Sequence[ReviewItem], classes: Sequence[str], csv_path: Path) -> Path:
    """Write `items` to `csv_path` and to the page of the same name. Return the path of the page."""
    items = [replace(item, path=os.path.abspath(item.path)) for item in items]  # noqa: PTH100 - preserves symlinks
    rows = ([getattr(item, column) for column in COLUMNS] for item in items)
    csv_content = "".join(f"{line}\n" for line in format_csv(COLUMNS, rows)).encode()
    page_path = csv_path.with_suffix(".html")
    page_content = render_page(items, classes, get_manifest_name(csv_path)).encode() + _format_checksum(csv_content)
    for path, content in ((csv_path, csv_content), (page_path, page_content)):
        with write_atomically(path) as temporary:
            temporary.write_bytes(content)
    return page_path


def check_replaceable(csv_path: Path) -> None:
    """Raise `NerpError` if `csv_path` exists and is not an unedited review, so that no manual label is overwritten."""
    if not csv_path.exists():
        return
    page_path = csv_path.with_suffix(".html")
    if not (page_path.is_file() and page_path.read_bytes().endswith(_format_checksum(csv_path.read_bytes()))):
        raise NerpError(f"{csv_path} exists and may contain edited labels; specify another --out.")


def get_manifest_name(csv_path: Path) -> str:
    return f"{csv_path.stem}-labels.csv"


def _format_checksum(csv_content: bytes) -> bytes:
    """Return the HTML comment that ends the page: a hash of `csv_content`."""
    return f"<!-- {xxhash.xxh3_64_hexdigest(csv_content)} -->\n".encode()
