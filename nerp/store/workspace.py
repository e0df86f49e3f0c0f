"""The workspace directory: its layout, its format version and its locks."""

import fcntl
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from nerp.errors import NerpError
from nerp.utils.files import remove_stale_temporaries, write_atomically

FORMAT_VERSION = 1
MARKER_FILE = "nerp-format.json"

# The subdirectories in which an interrupted write can leave a temporary file.
OUTPUT_DIRECTORY_PATTERNS = (
    "models",
    "snapshots",
    "records/runs",
    "records/graphs/*",
    "cache",
    "cache/*",
    "cache/features/*",
    "cache/answers/*",
)


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        # DuckDB treats a backslash as a separator, and neither it nor Arrow accepts a path that is not UTF-8.
        if "\\" in os.fsencode(self.root).decode(errors="backslashreplace"):
            raise NerpError(f"--workspace must be valid UTF-8 and contain no backslash, got {str(self.root)!r}.")
        self.cache = self.root / "cache"
        self.stages = self.cache / "stages"
        self.logs = self.root / "logs"
        self.models = self.root / "models"
        self.records = self.root / "records"
        self.snapshots = self.root / "snapshots"
        self.database = self.root / "nerp.duckdb"
        self.marker = self.root / MARKER_FILE
        self.used_cache_files: set[Path] = set()  # read or written by this run, so pruning keeps them
        self.stop_event = threading.Event()

        try:
            format_version = json.loads(self.marker.read_bytes())["format"]
        except (FileNotFoundError, ValueError):
            with write_atomically(self.marker) as temporary_path:
                temporary_path.write_text(json.dumps({"format": FORMAT_VERSION}))
        else:
            if format_version > FORMAT_VERSION:
                raise NerpError(f"The workspace {root} was written by a newer nerp; upgrade to open it.")

    @staticmethod
    def exists(root: Path) -> bool:
        return (root / MARKER_FILE).is_file()

    @property
    def is_read_only(self) -> bool:
        directories = (self.root, self.root / "locks", self.snapshots)
        return any(directory.exists() and not os.access(directory, os.W_OK) for directory in directories)

    def get_lock_path(self, name: str) -> Path:
        (self.root / "locks").mkdir(exist_ok=True)
        return self.root / "locks" / f"{name}.lock"

    @contextmanager
    def lock(self, name: str | Path, *, interruptible: bool = True) -> Iterator[None]:
        """Acquire the lock `name`, across threads and processes. If `interruptible`, Ctrl-C ends the wait."""
        lock = FileLock(name if isinstance(name, Path) else self.get_lock_path(name))
        while True:
            with suppress(Timeout):
                lock.acquire(timeout=1, poll_interval=0.01)
                break
            if interruptible:
                self.raise_if_interrupted()
        try:
            yield
        finally:
            lock.release()

    def raise_if_interrupted(self) -> None:
        """Raise if `stop_event` is set. Worker threads poll this, since only the main thread receives Ctrl-C."""
        if self.stop_event.is_set():
            raise NerpError("The run was interrupted.")

    def lock_cache(self, *, exclusive: bool = False) -> Callable[[], object]:
        """Acquire the cache lock, and return the function that releases it. Only pruning needs it `exclusive`."""
        descriptor = os.open(self.get_lock_path("cache"), os.O_RDWR | os.O_CREAT, 0o666)
        release_lock = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except BlockingIOError:
            release_lock()
            raise NerpError(f"A run is using {self.root}; try again when it has ended.") from None
        return release_lock

    def remove_stale_temporaries(self) -> None:
        directories = [self.root]
        for pattern in OUTPUT_DIRECTORY_PATTERNS:
            directories.extend(self.root.glob(f"{pattern}/"))
        remove_stale_temporaries(directories)
