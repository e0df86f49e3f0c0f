"""Download a CLIP from the Hugging Face Hub. Cached files are used without a request."""

import re
from contextlib import suppress
from pathlib import Path

from nerp.backbones.loading import transformers_config
from nerp.backbones.loading.directories import (
    OPEN_CLIP_CONFIG_FILE,
    OPEN_CLIP_WEIGHT_FILES,
    STANDARD_WEIGHT_FILES,
    get_weight_file_names,
    read_config,
)
from nerp.backbones.loading.weight_files import WEIGHT_SUFFIXES, list_shards
from nerp.errors import NerpError, format_error

HUB_PREFIX = "hf-hub:"
MAX_TIMEOUT_SECONDS = 24 * 3600


def configure_client() -> None:
    """Disable the hub client's telemetry and cap its timeouts. Call it before any request."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    # The HTTP client raises OverflowError for a timeout of over 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)


def find_cached_weights(hub_id: str) -> list[Path]:
    """Return the cached weight files of an open_clip tag, whose `hub_id` is `ORG/REPO/` or `ORG/REPO/FILE`."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, file_name = hub_id.rpartition("/")
    names = [str(Path(file_name).with_suffix(".safetensors")), file_name] if file_name else OPEN_CLIP_WEIGHT_FILES
    paths = (try_to_load_from_cache(repository, name) for name in names)
    return [Path(path) for path in paths if isinstance(path, str)]


def parse_repository_id(name: str) -> str | None:
    """Return `ORG/REPO` if `name` is `hf-hub:ORG/REPO` or `ORG/REPO`, and None if it looks like a local path."""
    if name.startswith(HUB_PREFIX):
        return name.removeprefix(HUB_PREFIX)
    match = re.fullmatch(r"(?P<organization>\w[\w-]*)/\w[\w.-]*", name)
    if not match or Path(match["organization"]).exists() or name.endswith(WEIGHT_SUFFIXES):
        return None
    return name


def infer_hub_name(weights_path: Path) -> str | None:
    """Return `hf-hub:ORG/REPO` if `weights_path` is a result of `download_weights`, and None otherwise."""
    match = re.search(r"/models--([^/]+)/snapshots/[0-9a-f]{40}$", weights_path.parent.as_posix())
    if not match or weights_path.name not in STANDARD_WEIGHT_FILES:
        return None
    return HUB_PREFIX + match[1].replace("--", "/")


def download_weights(repository: str) -> Path:
    """Download the configuration and weights of `repository` to one directory, and return the weights' path."""
    from huggingface_hub import errors, hf_hub_download

    configure_client()
    try:
        directory, repository_files = _download_config(repository)
        read_config(directory, repository)  # rejects an unsupported model before the large download
        supported_names = get_weight_file_names(directory)
        available_names = [name for name in supported_names if name in repository_files]
        if not available_names:
            raise NerpError(f"{repository} contains no weights file, such as {supported_names[0]}.")
        commit = directory.name
        weights_path = Path(hf_hub_download(repository, available_names[0], revision=commit))
        for shard in list_shards(weights_path):
            hf_hub_download(repository, shard.name, revision=commit)
    except errors.GatedRepoError:
        raise NerpError(f"{repository} is gated; accept its terms on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NerpError(f"{repository} is neither a local path nor an accessible model on the hub.") from None
    except OSError as error:
        reason = format_error(error.__cause__ or error)
        raise NerpError(f"{repository} is not a local path, and cannot be downloaded: {reason}") from None
    return weights_path


def download_file(repository: str, file_name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    configure_client()
    cached_path = try_to_load_from_cache(repository, file_name)
    return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(repository, file_name))


def _download_config(repository: str) -> tuple[Path, list[str]]:
    """Download the configuration of `repository`. Return the snapshot directory and all file names of `repository`."""
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    def list_repository_files() -> list[str]:
        return [file.path for file in get_cached_repo_tree(repository)]

    patterns = [OPEN_CLIP_CONFIG_FILE, *transformers_config.CONFIG_FILES]
    with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
        directory = Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=True))
        return directory, list_repository_files()
    directory = Path(snapshot_download(repository, allow_patterns=patterns))
    try:
        return directory, list_repository_files()
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that was filled file by file
        return directory, [path.name for path in directory.iterdir()]
