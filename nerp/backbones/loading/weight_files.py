"""Locate weight files and their shards."""

from pathlib import Path

from nerp.data.text_files import read_json
from nerp.errors import NerpError

INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")


def resolve_weights_path(path: Path) -> Path:
    """Make `path` absolute and follow symlinks, unless that loses its suffix or its adjacent config.json.

    Following a symlink in the Hugging Face cache would lose both.
    """
    path = path.parent.resolve() / path.name
    if not (path.is_symlink() and path.exists()):
        return path
    target = path.parent / path.readlink()
    loses_information = target.suffix != path.suffix or path.with_name("config.json").exists()
    if loses_information and path.name.endswith((*WEIGHT_SUFFIXES, INDEX_SUFFIX, ".npz")):
        return path
    return resolve_weights_path(target)


def list_shards(path: Path) -> list[Path]:
    """Return the files that `path` lists if it is a shard index, and otherwise only `path`."""
    if not path.name.endswith(INDEX_SUFFIX):
        return [path]
    try:
        shard_names = set(read_json(path)["weight_map"].values())
        return [path.with_name(name) for name in sorted(shard_names)]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise NerpError(f"{path} must have a weight_map that lists files in its directory.") from None
