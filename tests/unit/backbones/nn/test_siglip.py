"""SigLIP's towers and tokenizer, on a tiny random model."""

import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.backbones.siglip_tokenizer import SiglipTokenizer
from nerp.errors import NerpError
from support import fakes
from support.backbones import CPU, TOKENIZER_EDGE_CASES, assert_siglip_matches_open_clip


@pytest.fixture
def siglip(workspace, tmp_path):
    return resolve_backbone(workspace, fakes.save_random_siglip(tmp_path / "siglip"), "")


def test_siglip_matches_open_clip(siglip):
    assert_siglip_matches_open_clip(siglip)


def test_prompt_length_is_limited_to_context_length(siglip):
    clip = load_clip(siglip, CPU, torch.float32)
    assert clip.tokenize(["a " * 15]).shape == (1, 16)
    with pytest.raises(NerpError, match="longer than the 16 tokens"):
        clip.tokenize(["a", "a " * 16])


def test_cached_tokenizer_loads_without_download(siglip, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--tiny--SigLIP2"
    commit = "0" * 40
    shutil.copytree(tmp_path / "siglip", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    tokens = SiglipTokenizer(replace(siglip, name="by-name"))(TOKENIZER_EDGE_CASES)
    assert torch.equal(tokens, SiglipTokenizer(siglip)(TOKENIZER_EDGE_CASES))
