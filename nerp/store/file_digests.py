"""File digests, cached until a file's inode, size, mtime or ctime changes."""

import os
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence

from nerp.errors import PER_FILE_ERRORS
from nerp.store.workspace import Workspace
from nerp.utils.files import get_stat_signature, load_json, save_json
from nerp.utils.hashing import fingerprint, hash_file
from nerp.utils.unreadable import Unreadable

# Digests are sorted and hashed into cache keys, so an `Unreadable` among them is serialized as this prefix and its
# reason. Only this module knows that format.
PLACEHOLDER_PREFIX = "unopened: "


def hash_files(
    workspace: Workspace, paths: Sequence[str], hash_function: Callable[[str], str] = hash_file, *namespace: object
) -> list[str]:
    """Return the digest of each of `paths`. A file that cannot be opened gets a placeholder; see `get_open_error`.

    A custom `hash_function` needs a `namespace`, under which its results are cached.
    """
    indices_by_directory = defaultdict(list)
    for index, path in enumerate(paths):
        indices_by_directory[path.rpartition(os.sep)[0]].append(index)

    digests = [""] * len(paths)
    for directory, indices in indices_by_directory.items():
        cache_file = workspace.cache / "digests" / f"{fingerprint(os.path.realpath(directory), *namespace)}.json"
        cached_entries = load_json(cache_file) or {}
        new_entries: dict[str, str] = {}
        for index in indices:
            digests[index] = _get_or_compute_digest(paths[index], hash_function, cached_entries, new_entries)
        if new_entries:
            with workspace.lock("digests"):
                save_json(cache_file, (load_json(cache_file) or {}) | new_entries)
    return digests


def get_open_error(digest: str) -> Unreadable | None:
    """Return the error for which `digest` is a placeholder, or None if it is a content hash."""
    if not digest.startswith(PLACEHOLDER_PREFIX):
        return None
    return Unreadable(digest.removeprefix(PLACEHOLDER_PREFIX), is_transient=True)


def _get_or_compute_digest(
    path: str, hash_function: Callable[[str], str], cached_entries: dict[str, str], new_entries: dict[str, str]
) -> str:
    name = path.rpartition(os.sep)[2]
    try:
        status = os.stat(path)  # noqa: PTH116 - constructing a Path costs more than the call
        if not stat.S_ISREG(status.st_mode):
            return f"{PLACEHOLDER_PREFIX}not a regular file"
        signature = get_stat_signature(status)
        cached_signature, _, digest = cached_entries.get(name, "").partition("=")
        if cached_signature != signature:
            digest = hash_function(path)
            new_entries[name] = f"{signature}={digest}"
    except OSError as error:
        if error.errno not in PER_FILE_ERRORS:
            raise
        return f"{PLACEHOLDER_PREFIX}{error.strerror}"
    return digest
