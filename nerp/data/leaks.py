"""Detect test images that also occur among the training images."""

import os
from collections.abc import Callable, Sequence

import xxhash

from nerp.data.dataset import Split
from nerp.store.file_digests import get_open_error, hash_files
from nerp.store.workspace import Workspace

SAMPLE_BYTES = 1024


def find_leaked_images(workspace: Workspace, test: Split, training: Split) -> dict[str, str]:
    """Map each path in `test` to a byte-identical file in `training`, if there is one.

    Most training files are never sampled, so a file is hashed in full only if its size and a sample of its bytes
    match those of a test file.
    """

    def get_sizes(paths: list[str]) -> Sequence[object]:
        return list(map(_get_file_size, paths))

    def hash_samples(paths: list[str]) -> Sequence[object]:
        return hash_files(workspace, paths, _hash_file_sample, "sample")

    test_paths, train_paths = _filter_by_common_key(test.paths.tolist(), training.paths.tolist(), get_sizes)
    test_paths, train_paths = _filter_by_common_key(test_paths, train_paths, hash_samples)
    train_path_by_digest = dict(zip(hash_files(workspace, train_paths), train_paths, strict=True))
    return {
        path: train_path_by_digest[digest]
        for path, digest in zip(test_paths, hash_files(workspace, test_paths), strict=True)
        if digest in train_path_by_digest and not get_open_error(digest)
    }


def _filter_by_common_key(
    test_paths: list[str], train_paths: list[str], compute_keys: Callable[[list[str]], Sequence[object]]
) -> tuple[list[str], list[str]]:
    """Keep the `test_paths` and `train_paths` whose key occurs in both lists."""
    test_keys = compute_keys(test_paths)
    train_keys = compute_keys(train_paths)
    common_keys = set(test_keys) & set(train_keys)
    return (
        [path for path, key in zip(test_paths, test_keys, strict=True) if key in common_keys],
        [path for path, key in zip(train_paths, train_keys, strict=True) if key in common_keys],
    )


def _hash_file_sample(path: str) -> str:
    """Hash `SAMPLE_BYTES` from the middle of `path`, because headers and image borders are often identical."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - constructing a Path costs more than the read
        size = os.fstat(file.fileno()).st_size
        return xxhash.xxh3_64_hexdigest(os.pread(file.fileno(), SAMPLE_BYTES, size // 2), seed=size)


def _get_file_size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116 - constructing a Path costs more than the call
    except OSError:
        return -1
