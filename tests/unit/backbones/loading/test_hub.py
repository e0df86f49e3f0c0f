from huggingface_hub import constants

from nerp.backbones.loading import hub
from nerp.backbones.loading.resolve import resolve_backbone
from support import tags


def test_download_caps_overflowing_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(constants.HF_HUB_ETAG_TIMEOUT))
    assert int(hub.download_file("org/model", "config.json").name) * 1000 < 2**31  # epoll takes 32-bit milliseconds


def test_cached_tag_resolves_without_download(workspace, tmp_path, monkeypatch):
    weight_files = tags.register_tags(tmp_path, monkeypatch)
    monkeypatch.setattr("open_clip.download_pretrained", None)
    assert resolve_backbone(workspace, "tiny", "plain").weights == str(weight_files["plain"])


def test_download_disables_telemetry(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: str(constants.HF_HUB_DISABLE_TELEMETRY))
    assert hub.download_file("org/model", "config.json").name == "True"
