"""Image towers in ONNX Runtime, and the cache of converted towers."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from nerp.backbones import model
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.onnx import engine
from nerp.backbones.onnx.engine import Engine
from nerp.backbones.spec import Backbone
from nerp.images.decode import decode_image
from nerp.models import forward
from nerp.store.workspace import Workspace
from nerp.utils.unreadable import Unreadable
from support import fakes

CPU = torch.device("cpu")
SHALLOW_CONFIG = fakes.TINY_CONFIG | {"vision_cfg": fakes.TINY_CONFIG["vision_cfg"] | {"layers": 2}}
PIXELS = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@dataclass
class ConvertedClip:
    backbone: Backbone
    clip: model.Clip
    tower_directory: Path


@pytest.fixture(autouse=True)
def tower_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/nerp/towers"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    backbone = resolve_backbone(Workspace(root / "work"), fakes.save_random_clip(root / "model", SHALLOW_CONFIG), "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root))
        patch.setattr(model, "MIN_PARAMETERS_FOR_ONNX", 0)
        clip = model.load_clip(backbone, CPU, torch.float32, text=False)
        clip.onnx_towers.load_engine()
    return ConvertedClip(backbone, clip, next(root.glob("nerp/towers/*/tower.onnx")).parent)


@pytest.fixture
def mock_convert(converted):
    """Return a mock of the conversion, which copies the converted tower."""
    return Mock(side_effect=lambda directory: shutil.copytree(converted.tower_directory, directory, dirs_exist_ok=True))


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[:1], PIXELS.float().mean(dim=0, keepdim=True)])
def test_onnx_clip_matches_torch(converted, pixels):
    clip = converted.clip
    torch.testing.assert_close(forward.build_image_tower(clip, None)(pixels), clip.vision(pixels))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "min_error", "max_error"), [(torch.float32, 0, 1e-5), (torch.int8, 1e-5, 0.02)])
def test_onnx_siglip_matches_torch(workspace, tmp_path, monkeypatch, tower_cache, dtype, min_error, max_error):
    monkeypatch.setattr(model, "MIN_PARAMETERS_FOR_ONNX", 0)
    backbone = resolve_backbone(workspace, fakes.save_random_siglip(tmp_path / "siglip"), "")
    clip = model.load_clip(backbone, CPU, dtype, text=False)
    difference = forward.build_image_tower(clip, None)(PIXELS) - clip.create_vision_tower()(PIXELS)
    assert min_error <= difference.abs().max() <= max_error
    assert len(list(tower_cache.glob("*/tower.onnx"))) == 1


def test_tiny_and_bf16_towers_are_not_converted(converted, monkeypatch):
    assert model.load_clip(converted.backbone, CPU, torch.float32, text=False).onnx_towers is None
    monkeypatch.setattr(model, "MIN_PARAMETERS_FOR_ONNX", 0)
    assert model.load_clip(converted.backbone, CPU, torch.bfloat16, text=False).onnx_towers is None


def test_cached_tower_encodes_files(converted, mock_convert):
    Engine.load_or_convert("a", "fp32", mock_convert)
    path = str(fakes.draw_image(Path("image.png")))
    error, feature = Engine.load_cached("a", "fp32", prepack=False).encode_images(["missing.png", path])
    assert error == Unreadable("No such file or directory", is_transient=True)
    expected = converted.clip.vision(torch.tensor(decode_image(path, converted.backbone.preprocess))[None])
    np.testing.assert_allclose(feature, expected[0], atol=1e-5)


def test_tower_is_converted_once_per_key_precision_and_version(mock_convert, monkeypatch):
    for key, precision in [("a", "fp32"), ("a", "fp32"), ("b", "fp32"), ("a", "int8")]:
        Engine.load_or_convert(key, precision, mock_convert)
    assert mock_convert.call_count == 3
    monkeypatch.setattr(engine, "CONVERSION_VERSION", engine.CONVERSION_VERSION + 1)
    assert Engine.load_cached("a", "fp32") is None


@pytest.mark.parametrize("filename", ["tower.onnx", "weights"])
def test_truncated_tower_is_reconverted(converted, mock_convert, tower_cache, filename):
    Engine.load_or_convert("a", "fp32", mock_convert)
    os.truncate(next(tower_cache.glob(f"*/{filename}")), 1000)
    assert Engine.load_cached("a", "fp32", prepack=False) is None
    features = Engine.load_or_convert("a", "fp32", mock_convert)(PIXELS.numpy())
    np.testing.assert_allclose(features, converted.clip.vision(PIXELS), atol=1e-5)


def test_interrupted_conversion_leaves_no_directory(mock_convert, tower_cache):
    def convert_and_interrupt(directory):
        mock_convert(directory)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Engine.load_or_convert("a", "fp32", convert_and_interrupt)
    assert not any(path.is_dir() for path in tower_cache.iterdir())


def test_least_recently_used_tower_is_evicted(mock_convert, tower_cache, monkeypatch):
    monkeypatch.setattr(engine, "MAX_CACHED_TOWERS", 2)
    for key in "abac":
        Engine.load_or_convert(key, "fp32", mock_convert)
        for path in tower_cache.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [key for key in "abc" if Engine.load_cached(key, "fp32")] == ["a", "c"]


def test_engine_runs_with_unwritable_cache(converted, mock_convert, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    features = Engine.load_or_convert("a", "fp32", mock_convert)(PIXELS.numpy())
    np.testing.assert_allclose(features, converted.clip.vision(PIXELS), atol=1e-5)
    assert "set XDG_CACHE_HOME" in caplog.text


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_raises_instead_of_truncating(converted, tmp_path):
    (tmp_path / "tower.onnx").symlink_to("/dev/full")
    with pytest.raises(OSError, match=str(tmp_path)):
        engine.optimize_model(converted.tower_directory / "tower.onnx", tmp_path)
