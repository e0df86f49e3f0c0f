import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import numpy as np
import open_clip
import pytest
from PIL import Image

from nerp.images.decode import Augmentation, Preprocess, decode_image, read_and_apply
from nerp.images.pillow_settings import MAX_PIXELS
from nerp.utils.unreadable import Unreadable
from support import fakes, images

PREPROCESS = Preprocess((32, 32))


@pytest.mark.parametrize("size", [(32, 32), (20, 20), (97, 41), (45, 130), (33, 32)])
def test_transform_matches_open_clip(tmp_path, size):
    path = fakes.draw_image(tmp_path / "a.png", size=size)
    expected = open_clip.image_transform(32, is_train=False, mean=(0, 0, 0), std=(1, 1, 1))(Image.open(path))
    np.testing.assert_allclose(decode_image(str(path), PREPROCESS), expected.permute(1, 2, 0) * 255, atol=1.01)


def test_image_variants_decode_as_displayed(tmp_path):
    for path, (expected, tolerance) in images.create_image_variants(tmp_path).items():
        np.testing.assert_allclose(decode_image(path, PREPROCESS), expected, rtol=0, atol=tolerance, err_msg=path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unreadable_file_has_reason(tmp_path):
    for path, expected_reason in images.create_unreadable_images(tmp_path).items():
        assert expected_reason in decode_image(path, PREPROCESS).reason, path


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bytes_decode_like_file(tmp_path):
    for path in [*images.create_image_variants(tmp_path), *images.create_unreadable_images(tmp_path)]:
        if Path(path).is_file():
            from_bytes = decode_image(Path(path).read_bytes(), PREPROCESS)
            np.testing.assert_array_equal(from_bytes, decode_image(path, PREPROCESS), err_msg=path)


def test_open_error_is_transient_and_decoding_error_is_not():
    Path("empty.jpg").touch()
    assert decode_image("missing.jpg", PREPROCESS).is_transient
    assert not decode_image("empty.jpg", PREPROCESS).is_transient


def test_disk_error_is_raised(tmp_path, monkeypatch):
    path = str(fakes.draw_image(tmp_path / "a.png"))
    monkeypatch.setattr(Image, "open", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    with pytest.raises(OSError, match="Input/output"):
        decode_image(path, PREPROCESS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "gif", "bmp"])
def test_corrupt_file_gives_pixels_or_reason(tmp_path, suffix):
    path = fakes.draw_image(tmp_path / f"a.{suffix}", size=(12, 12))
    original = np.fromfile(path, np.uint8)
    random = np.random.default_rng(0)
    for _ in range(40):
        corrupt = original[: random.choice([len(original), random.integers(1, len(original))])].copy()
        corrupt[random.integers(len(corrupt), size=2)] = random.integers(256, size=2)
        corrupt.tofile(path)
        result = decode_image(str(path), PREPROCESS)
        assert result.reason if isinstance(result, Unreadable) else result.shape == (32, 32, 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("filename", ["large.png", "large.tif"])  # Pillow checks a TIFF's size again when it loads
def test_200_megapixels_decode(filename):
    Image.new("1", (20_000, 10_000), 1).save(filename)
    assert (decode_image(filename, PREPROCESS) == 255).all()


@pytest.mark.filterwarnings("error")
def test_pillow_settings_are_restored_after_last_reader(monkeypatch):
    path = str(fakes.draw_image(Path("a.png")))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # Pillow itself would reject the image
    block_size = Image.core.get_block_size()
    barrier = Barrier(2, timeout=10)

    def get_limit_after_other_reader(image):
        barrier.wait()  # the other reader starts after this one
        barrier.wait()  # and has finished
        return Image.MAX_IMAGE_PIXELS

    with ThreadPoolExecutor(1) as executor:
        limit = executor.submit(read_and_apply, path, get_limit_after_other_reader)
        barrier.wait()
        assert decode_image(path, PREPROCESS).shape == (32, 32, 3)
        barrier.wait()
    assert limit.result() == MAX_PIXELS
    assert (Image.MAX_IMAGE_PIXELS, Image.core.get_block_size()) == (100, block_size)


def test_crops_are_stable_across_releases():
    """The cache key of a crop's feature contains only the crop's name, so its pixels must never change."""
    Image.fromarray(np.dstack([*np.mgrid[:200, :250], np.zeros((200, 250))]).astype(np.uint8)).save("ramps.png")
    crops = [decode_image("ramps.png", PREPROCESS, Augmentation(name, 0.08)) for name in "ab"]
    assert [crop[[0, -1], [0, -1], :2].ravel().tolist() for crop in crops] == [[25, 108, 166, 246], [15, 246, 194, 14]]


@pytest.mark.parametrize("size", [(64, 48), (400, 3)])
def test_crop_is_determined_by_name(tmp_path, size):
    path = str(fakes.draw_image(tmp_path / "a.png", size=size))
    crops = [decode_image(path, PREPROCESS, Augmentation(name, 0.08)) for name in "aabcdef"]
    assert {crop.shape for crop in crops} == {(32, 32, 3)}
    assert crops[0].tobytes() == crops[1].tobytes()
    assert len({crop.tobytes() for crop in crops}) > 1
