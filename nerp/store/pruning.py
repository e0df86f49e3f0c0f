"""Measure a workspace's disk usage, and prune the cached arrays that no retained run used."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from nerp.errors import NerpError
from nerp.store.parquet import read_parquet
from nerp.store.workspace import Workspace
from nerp.utils.files import load_json

USAGE_TABLE = "cache_files"
HASH_PATTERN = "[0-9a-f]" * 32
# Only files whose use runs record. Tuned models and LLM answers are small, and expensive to recompute.
PRUNABLE_PATTERNS = ("features/*/[!.]*.parquet", "stages/*", f"*/{HASH_PATTERN}.npz")  # 0.2.0 wrote stages as .npz


@dataclass(frozen=True)
class DiskUsage:
    name: str  # the directory, relative to the workspace
    file_count: int
    total_bytes: int
    prunable_bytes: int


def build_usage_table(workspace: Workspace) -> pa.Table:
    """Return the table of the cached files that the current run has used in `workspace`."""
    files = sorted(str(path.relative_to(workspace.cache)) for path in workspace.used_cache_files.copy())
    return pa.table({"file": pa.array(files, pa.string())})


def find_prunable_files(workspace: Workspace, keep: int | None) -> set[Path]:
    """Return the cached files that none of the latest `keep` runs used. If `keep` is None, all runs count."""
    candidates = {path for pattern in PRUNABLE_PATTERNS for path in workspace.cache.glob(pattern)}
    used_files: set[str] = set()
    retained_run_count = 0
    for run_directory in sorted(workspace.records.glob("runs/[!.]*/"), key=_get_run_sort_key, reverse=True):
        if retained_run_count == keep:
            break
        table = read_parquet(run_directory / f"{USAGE_TABLE}.parquet", ["file"])
        if table is None:
            raise NerpError(
                f"Nothing is pruned, since the run {run_directory.name} has no record of what it used (0.1.0 wrote "
                f"none); --keep {retained_run_count} retains only the files that later runs used."
            )
        used_files.update(table["file"].to_pylist())
        if len(table):  # a run that failed before using the cache does not count
            retained_run_count += 1
    used_paths = {workspace.cache / file for file in used_files}
    return (candidates - used_paths) | _find_stale_unpacked_images(workspace.cache / "unpacked")


def prune_cache(workspace: Workspace, keep: int | None) -> int:
    """Delete the files that none of the latest `keep` runs used, and return the bytes freed. Fail during a run."""
    release_lock = workspace.lock_cache(exclusive=True)
    try:
        prunable_files = find_prunable_files(workspace, keep)
        freed_bytes = _sum_file_sizes(prunable_files)
        for path in prunable_files:
            path.unlink(missing_ok=True)
        for pattern in ("features/*/", f"unpacked/{HASH_PATTERN}/"):
            for directory in list(workspace.cache.glob(pattern)):
                with suppress(OSError):  # it is not empty
                    directory.rmdir()
        workspace.remove_stale_temporaries()
    finally:
        release_lock()
    return freed_bytes


def measure_disk_usage(workspace: Workspace, prunable_files: set[Path]) -> list[DiskUsage]:
    """Return the usage of each non-empty directory that nerp manages in `workspace`, largest first."""
    directories = list(workspace.cache.glob("[!.]*/"))
    directories += [
        workspace.models,
        workspace.records,
        workspace.snapshots,
        workspace.logs,
        workspace.root / "prefect",
    ]
    usages = []
    for directory in directories:
        files = [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]
        if files:
            usage = DiskUsage(
                name=str(directory.relative_to(workspace.root)),
                file_count=len(files),
                total_bytes=_sum_file_sizes(files),
                prunable_bytes=_sum_file_sizes(prunable_files.intersection(files)),
            )
            usages.append(usage)
    return sorted(usages, key=lambda usage: -usage.total_bytes)


def _find_stale_unpacked_images(unpacked_root: Path) -> set[Path]:
    """Return the images under `unpacked_root` whose source Parquet file has changed since they were unpacked."""
    current_names = {(load_json(marker) or {}).get("folder") for marker in unpacked_root.glob("*.json")}
    stale_directories = [path for path in unpacked_root.glob(f"{HASH_PATTERN}/") if path.name not in current_names]
    return {path for directory in stale_directories for path in directory.iterdir()}


def _get_run_sort_key(run_directory: Path) -> tuple[str, float]:
    """Return the start time in the run id, which has a resolution of one second, and the mtime to break ties."""
    return run_directory.name.rpartition("-")[0], run_directory.stat().st_mtime


def _sum_file_sizes(paths: Iterable[Path]) -> int:
    total_bytes = 0
    for path in paths:
        with suppress(FileNotFoundError):  # a temporary file of a run in progress
            total_bytes += path.lstat().st_size
    return total_bytes
