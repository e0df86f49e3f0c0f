import errno
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import EncoderOptions
from nerp.data.dataset import Split, find_images
from nerp.errors import NerpError
from nerp.images.formats import RawImagePath
from nerp.pipeline import feature_cache
from nerp.pipeline.context import RunContext
from nerp.pipeline.encoders import ImageEncoder
from nerp.store.embeddings import write_embeddings
from nerp.store.vectors import VectorStore
from nerp.utils.hashing import fingerprint, hash_file
from nerp.utils.unreadable import Unreadable
from support import fakes
from support.images import ORIENTATION


@pytest.fixture
def context(workspace):
    return RunContext(EncoderOptions(workspace=workspace.root, precision="fp32"))


@pytest.fixture
def backbone(workspace, tiny_clip):
    return resolve_backbone(workspace, tiny_clip, "")


def make_split(paths):
    return Split.from_items((path, 0) for path in paths)


def extract_from_paths(context, backbone, paths):
    images = feature_cache.hash_images(context, make_split(paths))
    return feature_cache.extract_backbone_features(context, backbone, images)


def test_only_modified_file_is_rehashed(context, animals, monkeypatch):
    files = find_images([animals])
    before = feature_cache.hash_images(context, files).digests
    hashed_paths = []
    monkeypatch.setattr(feature_cache, "hash_file", lambda path: hashed_paths.append(path) or "new")
    os.utime(files.paths[3], (0, 0))
    after = feature_cache.hash_images(context, files.take(np.arange(10))).digests
    assert hashed_paths == [files.paths[3]]
    assert after.tolist() == [*before[:3], "new", *before[4:10]]


def test_open_errors_are_not_cached(context, backbone, animals, monkeypatch):
    readable, forbidden = map(str, sorted(animals.glob("test/ant/*"))[:2])
    Path("dangling.png").symlink_to("later.png")
    Path("corrupt.png").write_text("no image")
    os.mkfifo("pipe.png")
    paths = ["missing.png", "dangling.png", readable, forbidden, "corrupt.png", "pipe.png"]

    def hash_unless_forbidden(path):  # permissions do not apply to root
        if path == forbidden:
            raise PermissionError(errno.EACCES, "Permission denied")
        return hash_file(path)

    with monkeypatch.context() as patch:
        patch.setattr(feature_cache, "hash_file", hash_unless_forbidden)
        features, skipped = extract_from_paths(context, backbone, paths)
    assert len(features) == 1
    assert skipped == {
        "missing.png": "No such file or directory",
        "dangling.png": "No such file or directory",
        forbidden: "Permission denied",
        "corrupt.png": "not an image in a format that Pillow reads",
        "pipe.png": "not a regular file",
    }
    (animals / "test/bee/test0.png").rename("later.png")
    _, skipped = extract_from_paths(context, backbone, paths)
    assert list(skipped) == ["missing.png", "pipe.png", "corrupt.png"]


def test_file_removed_after_hashing_is_skipped_until_restored(context, backbone, animals):
    images = feature_cache.hash_images(context, find_images([animals]))
    Path(images.paths[5]).rename("moved")
    _, skipped = feature_cache.extract_backbone_features(context, backbone, images)
    assert skipped == {images.paths[5]: "No such file or directory"}
    Path("moved").rename(images.paths[5])
    _, skipped = feature_cache.extract_backbone_features(context, backbone, images)
    assert skipped == {}


def test_extraction_without_keys_bypasses_cache(context, backbone):
    path = str(fakes.draw_image(Path("a.png")))
    uncached, errors = feature_cache.extract_vectors(context, ImageEncoder(backbone), ["missing.png", path], None)
    assert errors == {0: Unreadable("No such file or directory", is_transient=True)}
    assert not (context.workspace.cache / "features").exists()
    cached, _ = extract_from_paths(context, backbone, [path])
    np.testing.assert_array_equal(uncached, cached)


def test_parquet_output_is_chunked_and_requires_readable_image(context, backbone, animals, monkeypatch):
    monkeypatch.setattr(feature_cache, "PARQUET_CHUNK_ROWS", 4)
    missing = make_split(f"{index}.png" for index in range(5))
    files = find_images([animals])
    output_path = Path("out.parquet")
    with pytest.raises(NerpError, match=r"None of (the )?5 images"):
        feature_cache.write_features_to_parquet(context, backbone, missing, output_path)
    assert not output_path.exists()

    skipped = feature_cache.write_features_to_parquet(context, backbone, missing.concatenate(files), output_path)
    assert list(skipped) == missing.paths.tolist()
    expected, _ = extract_from_paths(context, backbone, files.paths)
    assert pq.read_table(output_path).to_pydict() == {"path": files.paths.tolist(), "embedding": expected.tolist()}


def test_reader_upgrade_keeps_valid_features_and_recomputes_others(context, backbone):
    gray = Image.open(fakes.draw_image(Path("plain.png"))).convert("L")
    gray.save("rejected.png")
    Image.fromarray(np.asarray(gray, np.float32) / 255).save("float.tif")
    Path("corrupt.png").write_text("no image")
    stored_feature = np.ones(fakes.TINY_CONFIG["embed_dim"], np.float32)
    stored_rows = {
        "plain.png": stored_feature,
        "rejected.png": Unreadable("a bad tag"),
        "float.tif": -stored_feature,
        "corrupt.png": Unreadable("corrupt"),
    }
    namespace = fingerprint(*ImageEncoder(backbone).make_key(context.precision))
    VectorStore(context.workspace, namespace).write((hash_file(path), row) for path, row in stored_rows.items())

    for _ in range(2):
        (plain, rejected, high_depth), skipped = extract_from_paths(context, backbone, stored_rows)
        assert skipped == {"corrupt.png": "not an image in a format that Pillow reads"}
        assert plain.tolist() == stored_feature.tolist()
        assert context.work_counts["images encoded"] == 3
        np.testing.assert_allclose(high_depth, rejected, atol=1e-5)


def test_raw_path_has_separate_features_only_if_rotated(context, backbone):
    image = Image.open(fakes.draw_image(Path("upright.png")))
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    image.save("rotated.png", exif=exif)
    paths = ["upright.png", "rotated.png", RawImagePath("upright.png"), RawImagePath("rotated.png")]
    (upright, rotated, _, raw_rotated), _ = extract_from_paths(context, backbone, paths)
    np.testing.assert_allclose(raw_rotated, upright, atol=1e-5)
    assert np.abs(rotated - upright).max() > 1e-3
    assert context.work_counts["images encoded"] == 3


def test_embeddings_are_written_to_non_utf8_directory():
    output_path = Path(os.fsdecode(b"caf\xe9"), "out.parquet")
    write_embeddings(output_path, [(["a.png"], np.ones((1, 2), np.float32))], "key", "label")
    with output_path.open("rb") as file:
        assert pq.read_table(file).to_pydict() == {"path": ["a.png"], "embedding": [[1, 1]]}
