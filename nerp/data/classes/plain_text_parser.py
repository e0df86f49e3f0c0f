"""Parse a plain-text class list, which may have a title, comments, bullets, ids or quotes."""

import csv
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from nerp.data.classes.columns import CLASS_ID
from nerp.data.classes.names import SPREADSHEET_ERROR, check_class_count, is_all_numeric
from nerp.data.text_files import COMMENT, DELIMITERS, HORIZONTAL_RULE, normalize_column_name
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

ID_THEN_NAME = re.compile(
    rf"(?P<id>{CLASS_ID.pattern})(?P<separator>[.)](?=\s)|\s*[:=](?!\d)|\s+-(?=\s)|(?=\s))\s*(?P<name>.+)"
)
NAME_THEN_ID = re.compile(r"(?P<name>.+?)(?P<separator>\s*[:=,;]|\s)\s*(?P<id>[0-9]{1,5})")
UNSPACED_COMMENT = re.compile(r"//|#(?![0-9]|[0-9a-fA-F]{6}$|$)")
BULLET = re.compile(r"(?:[-*+–—]\s+(?:\[[ xX]\]\s+)?|[•·◦▪‣]\s*)(?=\S)")
QUOTED = re.compile(r"""(?:"([^"]+)"|'(.+)'|“(.+)”|\u2018(.+)\u2019|`(.+)`|\*\*(.+)\*\*)""")
TITLE_LINE = re.compile(r".*:|.*\b(?:classes|labels|categories|(?:class|label) (?:list|names))\b.*", re.IGNORECASE)
HEADER_NAMES = ("class", "label", "category", "species", "name", "names")
SOURCE_CODE = re.compile(r""".*[\[{]|[\]})]+[,;]?|.*[:=]\s*[\[{(]\s*["'].*|.*["']\s*,\s*["'].*|\w+:\s*\[.*\]""")


def parse_plain_text(lines: Sequence[str], path: Path) -> dict[str, Sequence[str]]:
    """Parse `lines` as one class per line, with ids if every line has one, or as one line of delimited names."""
    lines = _strip_header(_strip_comments(lines, path), path)
    if len(lines) == 1:
        lines = _split_single_line(lines[0])
    check_class_count(len(lines), path)
    for line in lines:
        if re.search(r"\w:$", line):
            raise NerpError(
                f"{path} has headings such as {line!r} among its classes; delete them, or prefix them with #."
            )
    lines = _strip_bullets(lines, path)
    if all(line.endswith((",", ";")) for line in lines[:-1]):
        lines = [line.rstrip(",; ") for line in lines]
    is_symbol_list = sum(len(line) > 1 for line in lines) <= 1
    code_line = next(filter(SOURCE_CODE.fullmatch, lines), None)
    if code_line and not is_symbol_list:
        raise NerpError(
            f"In {path}, {code_line[:40]!r} looks like source code; put one name per line, or save the list as JSON."
        )
    columns = _parse_id_name_lines(lines) or {"name": lines}
    quoted_names = list(map(QUOTED.fullmatch, columns["name"]))
    if all(quoted_names):
        columns["name"] = [match[match.lastindex or 0] for match in quoted_names if match]
    if "id" not in columns and all("," in name or ";" in name for name in columns["name"]):
        logger.warning("Each line of %s is read as one class, including %r.", path, columns["name"][0])
    return columns


def _split_single_line(line: str) -> list[str]:
    delimiter = max(DELIMITERS, key=line.count)
    names = line.partition(": ")[2] or line
    cells = next(csv.reader([names], delimiter=delimiter, skipinitialspace=True))
    return list(filter(None, map(str.strip, cells)))


def _strip_bullets(lines: Sequence[str], path: Path) -> Sequence[str]:
    """Remove the bullets if the majority of `lines` has one. In that case every line must have one."""
    plain_lines = [line for line in lines if not BULLET.match(line)]
    if 2 * len(plain_lines) >= len(lines):
        return lines
    if plain_lines:
        raise NerpError(f"In {path}, {plain_lines[0]!r} has no bullet; add one if it is a class, or delete the line.")
    return [BULLET.sub("", line, count=1) for line in lines]


def _strip_comments(lines: Sequence[str], path: Path) -> list[str]:
    """Remove comments from `lines`.

    `#cats` is a comment unless most lines have that format. `#2 pencil` and `#ff0000` are always names.
    """
    lines = [re.split(r"\s(?:#|//)\s", line)[0].strip() for line in lines if not COMMENT.match(line)]
    if any(len(line) > 1 for line in lines):  # in a list of symbols, # is a class
        lines = [line for line in lines if line != "#"]
    comments = {line for line in lines if UNSPACED_COMMENT.match(line) and not SPREADSHEET_ERROR.fullmatch(line)}
    if not comments or 2 * len(comments) > len(lines):
        return lines
    logger.warning("These lines of %s are read as comments: %s", path, format_truncated_list(sorted(comments)))
    return [line for line in lines if line not in comments]


def _strip_header(lines: Sequence[str], path: Path) -> list[str]:
    """Remove horizontal rules from `lines`, and the first line if it is a title or a column name."""
    is_underlined = len(lines) > 1 and bool(HORIZONTAL_RULE.fullmatch(lines[1]))
    lines = [line for line in lines if not HORIZONTAL_RULE.fullmatch(line)]
    if len(lines) < 2 or _is_list_item(lines[0]):
        return lines
    precedes_list_items = len(lines) > 2 and all(map(_is_list_item, lines[1:]))
    # If other lines also resemble a header, as in "business class" and "first class", all are class names.
    is_only_header = _is_header_text(lines[0]) and not any(map(_is_header_text, lines[1:]))
    if is_underlined or precedes_list_items or is_only_header:
        logger.warning("The first line of %s, %r, is read as a title and not as a class.", path, lines[0])
        return lines[1:]
    return lines


def _is_header_text(line: str) -> bool:
    name = normalize_column_name(line)
    stem = name.removesuffix("name").removesuffix("names")
    return name in HEADER_NAMES or stem in HEADER_NAMES or bool(TITLE_LINE.fullmatch(line))


def _is_list_item(line: str) -> bool:
    """Return whether `line` starts with a bullet, a WordNet id, or a number and a separator."""
    if BULLET.match(line):
        return True
    match = ID_THEN_NAME.fullmatch(line)
    return bool(match and (match["separator"] or line[0] == "n"))


def _parse_id_name_lines(lines: Sequence[str]) -> dict[str, Sequence[str]] | None:
    """Split `lines` into an id and a name column, or return None if they do not all have an id."""
    for pattern in (ID_THEN_NAME, NAME_THEN_ID):
        matches = list(filter(None, map(pattern.fullmatch, lines)))
        if len(matches) < len(lines):
            continue
        ids = [match["id"] for match in matches]
        names = [match["name"] for match in matches]
        unique_name_count = len(set(names))
        # "1 euro" and "2 euro" are names: numbers without a separator are ids only if they are consecutive and the
        # names differ.
        is_enumeration = any(
            ids == list(map(str, range(start, start + len(ids))))
            and unique_name_count > max(1 + start, len(names) // 2)
            for start in (0, 1)
        )
        has_separators = all(match["separator"].strip() for match in matches)
        is_delimited = has_separators and unique_name_count > 1 and not is_all_numeric(names)
        if is_delimited and len(set(ids)) < len(ids):
            return {"name": names}
        if is_enumeration or is_delimited or all(class_id[0] == "n" for class_id in ids):
            return {"id": ids, "name": names}
    return None
