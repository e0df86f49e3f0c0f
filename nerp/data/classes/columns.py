"""The column names of a class list, common to all of its file formats."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from nerp.data.classes.names import is_all_numeric
from nerp.errors import NerpError

Columns = Mapping[str, Sequence[str]]  # cells by normalized column name

ID_COLUMNS = (
    *("index", "idx", "classindex", "number", "id", "classid", "labelid", "categoryid"),
    *("code", "wnid", "synset", "folder", "foldername", "directory"),
)
NAME_COLUMNS = (
    *("class", "classes", "label", "labels", "classname", "classnames", "labelname", "categoryname", "name", "names"),
    *("display", "displayname", "prompt", "promptname"),
)
IDENTIFYING_COLUMNS = (*ID_COLUMNS, *NAME_COLUMNS)  # ordered from the most id-like to the most readable
FALLBACK_COLUMNS = ("category", "categories", "species", "description")  # used as names only without a name column
LIST_COLUMNS = ("synonyms", "descriptions")  # each cell contains any number of texts, one per line
IS_BASE_BY_VALUE = {"base": True, "seen": True, "novel": False, "new": False, "unseen": False}
CLASS_ID = re.compile(r"n[0-9]{8}|[0-9]{1,5}")  # a WordNet id or a number


def is_split_column(column_name: str, cells: Sequence[str]) -> bool:
    """Return whether the column with `column_name` and `cells` marks classes as base or novel."""
    if column_name.removeprefix("is") in IS_BASE_BY_VALUE or column_name in ("split", "basenovel"):
        return any(cells)
    if column_name in IDENTIFYING_COLUMNS:
        return False
    return 2 * sum(cell.lower() in IS_BASE_BY_VALUE for cell in cells) > len(cells)


def infer_column_names(columns: Sequence[Sequence[str]], path: Path) -> Columns:
    """Name headerless `columns`: an optional split column, and from right to left `name`, `id` and `index`."""
    split_cells = next((cells for cells in columns[1:] if is_split_column("", cells)), None)
    name_columns = [cells for cells in columns if cells is not split_cells]
    max_column_count = 3 if is_all_numeric(name_columns[0]) else 2
    if len(name_columns) > max_column_count:
        raise NerpError(f"{path} has {len(columns)} values for each class; label the id and the name among them.")
    named_columns = dict(zip(("name", "id", "index"), reversed(name_columns), strict=False))
    if split_cells is not None:
        named_columns["split"] = split_cells
    return named_columns
