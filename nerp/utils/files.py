"""Atomic writes, and removal of the temporary files of processes that were killed."""

import json
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nerp.utils.processes import has_exited

HOST_ID = f"{zlib.crc32(socket.gethostname().encode()):08x}"
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}(?:-(?P<host>[0-9a-f]{8})-(?P<pid>\d+))?\.draft")
STALE_AFTER_SECONDS = 24 * 3600  # for another host's file, whose process cannot be checked


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file, link or directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}-{HOST_ID}-{os.getpid()}.draft")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # as on a full disk
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise
    finally:
        _remove_path(temporary)


def load_json(path: Path) -> Any:
    """Read `path`. Return None if it is missing or corrupt, which callers treat as a cache miss."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def save_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(value))


def get_stat_signature(stat: os.stat_result) -> str:
    """Return a string that changes when the file does. Unlike mtime, ctime cannot be reset by a copy or an editor."""
    return f"{stat.st_ino:x} {stat.st_size:x} {stat.st_mtime_ns:x} {stat.st_ctime_ns:x}"


def remove_stale_temporaries(directories: Iterable[Path]) -> None:
    """Remove the temporary files that killed processes left in `directories`."""
    for path in (path for directory in directories for path in directory.glob(".*.draft")):
        if writer := TEMPORARY_NAME.fullmatch(path.name):
            with suppress(FileNotFoundError, PermissionError):
                writer_exited = writer["host"] == HOST_ID and has_exited(int(writer["pid"]))
                if writer_exited or time.time() - path.lstat().st_mtime > STALE_AFTER_SECONDS:
                    _remove_path(path)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
