"""The exception for errors that users can fix, and helpers for its messages."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the functions on arrays do not import pydantic
    from pydantic import ValidationError

# An image with one of these is skipped. Any other errno may be a disk failure, which must not shrink a dataset.
PER_FILE_ERRORS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


class NerpError(Exception):
    """An invalid input or setting. Commands report it in one sentence, without a traceback."""


def check_system() -> None:
    """Reject other platforms than Linux and macOS, since locks, symlinks and process groups need POSIX."""
    if sys.platform not in ("linux", "darwin"):
        raise NerpError(f"nerp runs on Linux and macOS, not on {sys.platform}; on Windows, run it inside WSL 2.")


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " (did you mean ...?)" for the entry of `choices` closest to `word`, or "" if none is close."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" (did you mean {matches[0]!r}?)" if matches else ""


def format_truncated_list(names: Sequence[str], max_count: int = 3) -> str:
    """Quote the first `max_count` of `names`, and count the remainder."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(repr(name) for name in names[:max_count]) + suffix


def format_validation_error(error: "ValidationError") -> str:
    """Return the first invalid field of `error` and the reason. The value is omitted, since it may be a secret."""
    details = error.errors()[0]
    reason = details["msg"].removeprefix("Value error, ")
    return f"{details['loc'][0]}: {reason}" if details["loc"] else reason


def describe_invalid_utf8(text: str) -> str | None:
    """Return an error message if `text` contains a file name that is not valid UTF-8."""
    name = next((word for word in re.split(r"[\"'\s]", text) if re.search("[\udc80-\udcff]", word)), None)
    if name is None:
        return None
    return f"The path with {os.fsencode(name).decode(errors='backslashreplace')} is not valid UTF-8; rename it."


def format_error(error: BaseException) -> str:
    """Format `error` as one line."""
    if isinstance(error, NerpError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    if isinstance(error, UnicodeEncodeError) and (message := describe_invalid_utf8(error.object)):
        return message
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
