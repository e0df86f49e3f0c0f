"""Build the error for a file or directory that no reader supports, with a hint on how to convert it."""

from itertools import islice
from pathlib import Path

from nerp.data.file_listing import IMAGE_SUFFIXES, iter_files
from nerp.data.readers.json_manifest import JSON_SUFFIXES
from nerp.data.readers.manifest import LIST_SUFFIXES, MANIFEST_SUFFIXES, is_manifest
from nerp.data.text_files import SPREADSHEET_SUFFIXES
from nerp.errors import NerpError

ARCHIVE_SUFFIXES = (".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zip", ".zst")
UNSUPPORTED_SUFFIXES = (
    *(".arrow", ".h5", ".hdf5", ".mat", ".mdb", ".npy", ".npz", ".pkl", ".rec", ".tfrecord"),
    *(".xml", ".yaml", ".yml"),
)
SUPPORTED_LAYOUTS = "a directory for each class, or a CSV of path,label"
MAX_CANDIDATE_FILES = 1000


def build_file_type_error(file: Path) -> NerpError:
    return NerpError(f"{file} is {_describe_file_type(file)}.")


def build_layout_error(directory: Path, only_class: str | None = None) -> NerpError:
    """Build the error for a `directory` that has no classes, or only the class `only_class`."""
    has_images = bool(next(iter_files(directory), None))
    if only_class:
        message = f"{directory} has only the class {only_class!r}"
    elif has_images:
        message = f"{directory} has no directory for each class"
    else:
        message = f"{directory} contains no images"
    data_file = _find_likely_data_file(directory, has_images)
    if data_file:
        return NerpError(
            f"{message}, and {data_file.relative_to(directory)} in it is {_describe_file_type(data_file)}."
        )
    if only_class:
        return NerpError(
            f"{message}; pass that directory if it contains the classes, or list more classes with --classes."
        )
    return NerpError(f"{message}; provide {SUPPORTED_LAYOUTS}, and pass unlabelled images with --pool.")


def _find_likely_data_file(directory: Path, has_images: bool) -> Path | None:
    """Return the file under `directory` that most likely contains the labels or, unless `has_images`, the images."""

    def rank_file(file: Path) -> tuple[int, bool, bool]:
        return len(file.parts), "train" not in file.name.lower(), "label" not in file.name.lower()

    label_suffixes = [
        (*MANIFEST_SUFFIXES, *SPREADSHEET_SUFFIXES),
        (*UNSUPPORTED_SUFFIXES, *JSON_SUFFIXES),
        LIST_SUFFIXES,
    ]
    suffix_groups = [*label_suffixes, ARCHIVE_SUFFIXES] if has_images else [ARCHIVE_SUFFIXES, *label_suffixes]
    for suffixes in suffix_groups:
        files = map(Path, islice(iter_files(directory, suffixes), MAX_CANDIDATE_FILES))
        candidates = [file for file in files if not file.name.lower().startswith(("readme", "licen"))]
        if candidates:
            return min(candidates, key=rank_file)
    return None


def _describe_file_type(file: Path) -> str:
    suffix = file.suffix.lower()
    if suffix in ARCHIVE_SUFFIXES:
        return f"an archive, which is not supported; unpack it into {SUPPORTED_LAYOUTS}"
    if suffix in SPREADSHEET_SUFFIXES:
        return "a spreadsheet; save it as CSV in UTF-8, and pass that file"
    if suffix in IMAGE_SUFFIXES:
        return f"a single image; provide {SUPPORTED_LAYOUTS}"
    if is_manifest(file) and suffix != ".json":
        return "a table; if it labels the images, pass that file"
    return f"in an unsupported format; export {SUPPORTED_LAYOUTS}"
