"""Read `nerp.toml`, and merge settings from sources of different precedence."""

import logging
import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nerp.errors import NerpError, format_suggestion

logger = logging.getLogger(__name__)

DEFAULT_CONFIG_PATH = Path("nerp.toml")
RECIPE_SHORTCUTS = ("epochs", "template")
# These are relative to the file that sets them.
PATH_SETTINGS = ("workspace", "data_root", "vllm_env", "classes", "pairs", "mean_image", "train", "pool")
# Each setting also overrides these others, if they come from a source of lower precedence.
IMPLIED_OVERRIDES = {
    "prior": ("text_prior", "image_prior"),
    "calibration": ("tau", "delta", "min_entropy", "max_confidence", "rule"),
    "tau": ("calibration",),
    "graph": ("pairs",),
    "pairs": ("graph",),
}


def read_config(path: Path | None, valid_keys: Collection[str], valid_dataset_keys: Collection[str]) -> dict[str, Any]:
    """Return the settings in `path`, or in the working directory's `nerp.toml` if that exists."""
    if path is None and not DEFAULT_CONFIG_PATH.exists():
        return {}
    path = Path(path or DEFAULT_CONFIG_PATH).expanduser()
    try:
        settings = _parse_table(tomllib.loads(path.read_text(encoding="utf-8-sig")), valid_keys, path)
    except ValueError as error:
        raise NerpError(f"{path} is not TOML in UTF-8: {error}.") from None
    tables = settings.get("datasets")
    if tables is not None:
        if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
            raise NerpError(f"In {path}, datasets must contain one table for each dataset, as in [datasets.eurosat].")
        settings["datasets"] = {name: _parse_table(table, valid_dataset_keys, path) for name, table in tables.items()}
    return settings


def get_table_name(path: Path, table_names: Collection[str]) -> str:
    """Return the last part of `path` if it is in `table_names`, and else its resolved name or, for a file, its stem."""
    if path.name in table_names:
        return path.name
    return path.resolve().name if path.is_dir() else path.stem


def warn_of_similar_table(name: str, table_names: Collection[str]) -> None:
    if name in table_names:
        return
    names_by_key = {Path(table_name).name.casefold(): table_name for table_name in table_names}
    if matches := get_close_matches(name.casefold(), names_by_key, n=1, cutoff=0.8):
        logger.warning("[datasets.%s] does not apply to %r; rename it if it should.", names_by_key[matches[0]], name)


def drop_overridden(higher: dict[str, Any], lower: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `lower` that `higher` does not override, directly or through `set`."""
    overridden = set(higher)
    overridden |= parse_assignments(higher.get("set", [])).keys() & RECIPE_SHORTCUTS
    overridden |= {implied for name in higher for implied in IMPLIED_OVERRIDES.get(name, ())}
    remaining = {name: value for name, value in lower.items() if name not in overridden}
    tables = remaining.get("datasets")
    if isinstance(tables, dict):
        remaining["datasets"] = {name: _drop_overridden_in_table(higher, table) for name, table in tables.items()}
    return remaining


def to_assignment_list(value: Any) -> list[Any]:
    if isinstance(value, dict):  # a [set] table
        return [f"{name}={item}" for name, item in value.items()]
    return to_list(value)


def to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_assignments(assignments: Any) -> dict[str, str]:
    """Parse `assignments`, which are `NAME=VALUE` strings or a table."""
    values = {}
    for assignment in to_assignment_list(assignments):
        name, _, value = str(assignment).partition("=")
        values[name.strip()] = value
    return values


def _drop_overridden_in_table(higher: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    """Override the recipe values of a dataset's `table` individually, so that `--set` keeps the rest of its recipe."""
    remaining = drop_overridden(higher, table)
    if "set" in table:
        overridden = parse_assignments(higher.get("set", [])).keys() | (higher.keys() & RECIPE_SHORTCUTS)
        assignments = to_assignment_list(table["set"])
        remaining["set"] = [item for item in assignments if overridden.isdisjoint(parse_assignments([item]))]
    return remaining


def _parse_table(table: dict[str, Any], valid_keys: Collection[str], config_path: Path) -> dict[str, Any]:
    settings = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in valid_keys:
            raise NerpError(f"{config_path} sets the unknown {key!r}{format_suggestion(name, valid_keys)}.")
        is_path = name in PATH_SETTINGS or (name == "class_balance" and value not in ("unknown", "even"))
        settings[name] = _resolve_paths(value, config_path.parent) if is_path else value
    return settings


def _resolve_paths(value: Any, directory: Path) -> Any:
    if isinstance(value, list):
        return [_resolve_paths(item, directory) for item in value]
    return directory / Path(value).expanduser() if isinstance(value, str) else value
