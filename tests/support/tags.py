"""A tiny CLIP as a registered open_clip model, with its weights in a Hugging Face cache."""

from huggingface_hub import constants
from open_clip import factory, pretrained

from support import fakes


def register_tags(directory, monkeypatch):
    """Add `tiny` and `tiny-quickgelu`, and return each tag's file. Only `quick` has QuickGELU and a mean of 0.5."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(directory / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tags = {"quick": {"quick_gelu": True, "mean": (0.5,) * 3}, "plain": {}}
    commit, files = "1" * 40, {}
    for seed, (name, tag) in enumerate(tags.items()):
        tag["hf_hub"], repository = f"org/{name}/", directory / f"hub-cache/models--org--{name}"
        fakes.save_random_clip(repository / "blobs", seed=seed)
        files[name] = file = repository / "snapshots" / commit / "open_clip_model.safetensors"
        file.parent.mkdir(parents=True)
        file.symlink_to((repository / "blobs" / file.name).rename(repository / "blobs" / ("a" * 64)))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    monkeypatch.setitem(pretrained._PRETRAINED, "tiny", tags)
    monkeypatch.setitem(
        factory._MODEL_CONFIGS, "tiny", {k: v for k, v in fakes.TINY_CONFIG.items() if k != "quick_gelu"}
    )
    monkeypatch.setitem(factory._MODEL_CONFIGS, "tiny-quickgelu", fakes.TINY_CONFIG)
    return files
