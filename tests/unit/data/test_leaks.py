from pathlib import Path

import numpy as np

from nerp.data import leaks
from nerp.data.dataset import Split
from nerp.store import file_digests


def test_leak_check_hashes_only_files_with_matching_sample(workspace, monkeypatch):
    generator = np.random.default_rng(0)
    hashed_paths = []
    contents = {f"{split}{index}": generator.bytes(5000) for split in ("test", "train") for index in range(10)}
    contents |= {"train3": contents["test7"], "train4": b"other" + contents["test8"][5:]}
    for name, content in contents.items():
        Path(name).write_bytes(content)

    def record_hashed_paths(workspace, paths, *sample_arguments):
        hashed_paths.extend([] if sample_arguments else paths)
        return file_digests.hash_files(workspace, paths, *sample_arguments)

    monkeypatch.setattr(leaks, "hash_files", record_hashed_paths)
    test, train = (Split.from_items((f"{split}{index}", 0) for index in range(10)) for split in ("test", "train"))
    assert leaks.find_leaked_images(workspace, test, train) == {"test7": "train3"}
    assert hashed_paths == ["train3", "train4", "test7", "test8"]
