"""Identify the path, label, name and split columns of a manifest."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nerp.data.text_files import normalize_column_name
from nerp.errors import NerpError, format_truncated_list

# The accepted column names of each role, in groups of decreasing priority. Two columns of one group are ambiguous.
COLUMN_NAMES_BY_ROLE = {
    "path": (
        ("path",),
        ("filepath", "imagepath", "imgpath", "relativepath", "relpath", "fullpath", "paths", "filepaths"),
        ("file", "filename", "imagefile", "imagefilename", "imagename", "fname", "files", "filenames"),
        ("image", "img", "images", "photo", "picture"),
        ("imageid", "imgid"),
        ("id",),
    ),
    "label": (
        ("label",),
        ("labels", "class", "classes", "category", "target", "finelabel", "species"),
        ("labelid", "classid", "categoryid", "classindex", "classidx", "wnid"),
        ("choice", "choices", "groundtruth"),
    ),
    "name": (("labelname",), ("classname",), ("categoryname",)),
    "split": (("split",), ("set", "subset", "partition", "phase", "usage", "datasplit"), ("dataset",)),
}

ManifestEntry = dict[str, str]  # one row by role: `path`, and any of `label`, `name` and `split`


class Manifest(NamedTuple):
    entries: Iterator[ManifestEntry]
    class_names: Sequence[str] = ()  # of the labels 0, 1, ..., if the file declares them


class MissingColumnError(NerpError):
    """A table has no path column or no label column, but may otherwise be valid."""


def find_columns(column_names: Sequence[str], role: str) -> list[int]:
    """Return the indices of the `column_names` that have the highest priority for `role`."""
    for accepted_names in COLUMN_NAMES_BY_ROLE[role]:
        indices = [index for index, name in enumerate(column_names) if normalize_column_name(name) in accepted_names]
        if indices:
            return indices
    return []


def assign_column_roles(
    column_names: Sequence[str], path: Path, *, with_labels: bool, is_one_hot: bool = False
) -> dict[str, int]:
    """Map each role to its index in `column_names`. Unless `with_labels` is set, only `path` is assigned."""
    index_by_role = {}
    for role in COLUMN_NAMES_BY_ROLE if with_labels else ["path"]:
        indices = find_columns(column_names, role)
        if len(indices) > 1:
            ambiguous_names = format_truncated_list([column_names[index] for index in indices])
            raise NerpError(f"{path} has the ambiguous columns {ambiguous_names}; name exactly one of them {role}.")
        if indices:
            index_by_role[role] = indices[0]
    if "label" not in index_by_role and "name" in index_by_role:
        index_by_role["label"] = index_by_role.pop("name")
    required_roles = ("path", "label") if with_labels and not is_one_hot else ("path",)
    for role in required_roles:
        if role not in index_by_role:
            raise MissingColumnError(
                f"{path} needs a column called {role}, but has {format_truncated_list(column_names, 8)}."
            )
    return index_by_role
