"""Normalize, compare and validate class names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from nerp.errors import NerpError

MAX_CLASSES = 50_000
MAX_NAME_LENGTH = 200
INTEGER = re.compile(r"0*([0-9]{1,18})(?:\.0+)?")  # pandas writes 3.0 in a column with missing values
WORDNET_ID = re.compile(r"n[0-9]{8}")
# Such as #REF!, #NAME? and #N/A, in any spreadsheet locale.
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\W\da-z][^\sa-z]*[!?]|#N/[AD]|#NV|#{3,}|Err:[0-9]{3}")
UNLABELLED_NAME = re.compile(
    r"(?:un[-_ ]?label+ed|not?[-_ ]?label(?:l?ed|s)?|to[-_ ]?(?:label|sort)|unsorted|unsup(?:ervised)?)"
    r"(?:[-_ ]?(?:data|images|set))?",
    re.IGNORECASE,
)


def check_class_count(count: int, source: Path, min_count: int = 2) -> None:
    if not min_count <= count <= MAX_CLASSES:
        raise NerpError(f"{source} must have from 2 to {MAX_CLASSES:,} classes, but has {count:,}.")


def validate_class_names(names: Sequence[str], source: Path, min_count: int = 2) -> tuple[str, ...]:
    """Check the count and the lengths of `names`, and return them with Unicode normalized."""
    check_class_count(len(names), source, min_count)
    normalized_names = tuple(map(normalize_unicode, names))
    for class_number, name in enumerate(normalized_names, start=1):
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise NerpError(
                f"Class {class_number} of {source} needs a name of 1 to {MAX_NAME_LENGTH} characters, got {len(name)}."
            )
    return normalized_names


def normalize_unicode(name: str) -> str:
    """Convert `name` to NFC without zero-width or non-breaking spaces, so that identical-looking names are equal."""
    return unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", name).strip()).replace("\xa0", " ")


def make_match_key(name: str) -> str:
    """Return a key for comparing `name` that ignores case, underscores and the zero padding of an integer."""
    integer = INTEGER.fullmatch(name)
    return integer[1] if integer else " ".join(normalize_unicode(name).replace("_", " ").casefold().split())


class NameIndex:
    """An index of `names` in which an exact match takes precedence over a match by `make_match_key`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._indices_by_name: dict[str, list[int]] = {}
        self._indices_by_key: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._indices_by_name.setdefault(name, []).append(index)
            self._indices_by_key.setdefault(make_match_key(name), []).append(index)

    def find_indices(self, name: str) -> list[int]:
        return self._indices_by_name.get(name) or self._indices_by_key.get(make_match_key(name), [])

    def find_name(self, name: str) -> str | None:
        """Return the indexed name that matches `name`, or None unless there is exactly one."""
        matches = {self.names[index] for index in self.find_indices(name)}
        return matches.pop() if len(matches) == 1 else None


def is_all_numeric(names: Iterable[str]) -> bool:
    return all(map(INTEGER.fullmatch, names))


def disambiguate_names(names: Sequence[str]) -> tuple[str, ...]:
    """Append a counter to duplicates in `names`, as in "missile (2)". Distinct classes may have the same name."""
    reserved_names = set(names)
    counters = dict.fromkeys(names, 0)
    unique_names = []
    for name in names:
        counters[name] += 1
        while counters[name] > 1 and f"{name} ({counters[name]})" in reserved_names:
            counters[name] += 1
        unique_names.append(name if counters[name] == 1 else f"{name} ({counters[name]})")
    return tuple(unique_names)
