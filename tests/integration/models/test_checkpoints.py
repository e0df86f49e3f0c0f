import json
import logging
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nerp
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.config.options import RunOptions
from nerp.data.dataset import Dataset, Split
from nerp.errors import NerpError
from nerp.models.factory import create_model
from nerp.models.tuners.registry import create_tuner, get_recipe_type
from support import fakes

DTD = Dataset("dtd", Path(), True, (), Split.from_items(), Split.from_items(), Split.from_items())


@pytest.fixture
def backbone(workspace, tiny_clip):
    return resolve_backbone(workspace, tiny_clip, "")


@pytest.fixture
def load_checkpoint(workspace, backbone):
    def load_model(path, backbone=backbone, **overrides):
        return create_model(workspace, RunOptions(checkpoint=str(path), **overrides), backbone, DTD, 2)

    return load_model


def create_original_state(method, backbone, **overrides):
    tuner = create_tuner(method, get_recipe_type(method).from_published(method, "dtd", overrides), backbone, seed=5)
    return tuner, {tuner.to_original_name(name): tensor for name, tensor in tuner.state_dict().items()}


def save_dassl_run(directory, state, epoch=2):
    """Save `state` as Dassl does, with an optimizer object inside the scheduler's state."""
    subdirectory = Path(directory, "prompt_learner")
    subdirectory.mkdir(parents=True, exist_ok=True)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)}
    torch.save({"state_dict": state, "scheduler": scheduler}, subdirectory / f"model.pth.tar-{epoch}")
    (subdirectory / "checkpoint").write_text(f"model.pth.tar-{epoch}\n")
    return subdirectory / f"model.pth.tar-{epoch}"


@pytest.mark.parametrize(
    ("method", "sizes"),
    [
        ("coop", {"tokens": 16}),
        ("cocoop", {"hidden": 8}),
        ("tcp", {"hidden": 8}),
        ("maple", {"deep_blocks": 2}),
        ("promptsrc", {"text_blocks": 2, "vision_blocks": 3, "vision_tokens": 2}),
        ("mma", {"first_block": 8, "blocks": 4}),
        ("mmrl", {"space": 24, "tokens": 3}),
    ],
)
def test_checkpoint_determines_method_and_sizes(backbone, load_checkpoint, method, sizes):
    tuner, state = create_original_state(method, backbone, **sizes)
    assert load_checkpoint(save_dassl_run("run", state)).tuner.key == tuner.key


def test_checkpoint_path_resolves_directories_and_placeholders(backbone, load_checkpoint):
    save_dassl_run("out/dtd/seed2", {}, epoch=9)
    file = save_dassl_run("out/dtd/seed2", create_original_state("coop", backbone)[1], epoch=10)
    for path in ("out/{dataset}/seed{seed}", file.parent, file):
        assert load_checkpoint(path).file == str(file.resolve())


def test_unrecorded_recipe_values_are_logged_and_overridable(backbone, load_checkpoint, caplog):
    file = save_dassl_run("run", create_original_state("mma", backbone)[1])
    with caplog.at_level(logging.INFO, "nerp"):
        load_checkpoint(file)
    assert "assuming template='a photo of a {}.', scale=0.001" in caplog.text
    recipe = load_checkpoint(file, template="{} texture.", set=["scale=0.01"]).recipe
    assert (recipe.template, recipe.scale) == ("{} texture.", 0.01)


@pytest.mark.parametrize(
    ("method", "name", "tensor", "message"),
    [
        ("maple", "prompt_learner.compound_prompts_text.7", None, "missing the tensor .*text.7"),
        ("maple", "prompt_learner.proj.weight", None, "missing the tensor .*proj.weight"),
        ("mmrl", "image_encoder.proj_rep", None, "missing the tensor .*proj_rep"),
        ("cocoop", "ctx", None, "missing the tensor 'ctx'"),
        ("coop", "ctx", torch.zeros(4, 7), r"ctx has shape \[4, 7\].*\[4, 32\]"),
        ("coop", "ctx", torch.zeros(5, 4, 32), "cannot score novel classes"),
        ("coop", "ctx", torch.full((4, 32), torch.nan), "not finite"),
        ("coop", "lora.weight", torch.zeros(1), "unexpected keys for coop: 'lora.weight'"),
    ],
)
def test_checkpoint_rejects_invalid_tensor(backbone, load_checkpoint, method, name, tensor, message):
    _, state = create_original_state(method, backbone)
    if tensor is None:
        del state[name]
    else:
        state[name] = tensor
    with pytest.raises(NerpError, match=message):
        load_checkpoint(save_dassl_run("run", state))


def test_checkpoint_rejects_conflicting_tuner_option(backbone, load_checkpoint):
    with pytest.raises(NerpError, match=r"--tuner maple contradicts .* coop"):
        load_checkpoint(save_dassl_run("run", create_original_state("coop", backbone)[1]), tuner="maple")


def test_checkpoint_rejects_pickled_code_without_running_it(load_checkpoint):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("created",)

    torch.save({"state_dict": {}, "scheduler": DirectoryCreator()}, "model.pth.tar-1")
    with pytest.raises(NerpError, match="not safe to load"):
        load_checkpoint("model.pth.tar-1")
    assert not Path("created").exists()


def test_checkpoint_rejects_corrupt_and_missing_files(backbone, load_checkpoint):
    file = save_dassl_run("run", create_original_state("coop", backbone)[1])
    for content in (file.read_bytes()[:300], b"", b"hello"):
        file.write_bytes(content)
        with pytest.raises(NerpError, match=r"damaged|corrupt"):
            load_checkpoint("run")
    with pytest.raises(NerpError, match="does not exist"):
        load_checkpoint("elsewhere")


def test_saved_model_loads_only_on_its_backbone(run, animals, tmp_path):
    trained = run(animals, tuner="mmrl", epochs=1, template="a drawing of {}.")
    ((file,),) = trained.rows("file", "models")
    loaded = run(animals, checkpoint=file)
    assert (loaded.predictions, loaded.work) == (trained.predictions, {})
    with pytest.raises(NerpError, match="tuned on other weights"):
        run(animals, checkpoint=file, backbone=fakes.save_random_clip(tmp_path / "other", seed=1))


def test_finetuned_priors_refer_to_pretrained_backbone(run, animals, tmp_path):
    other = fakes.save_random_clip(tmp_path / "other", seed=1)
    model = run(animals, checkpoint=str(tmp_path / "other/open_clip_model.safetensors"), prior="residual")
    assert model.rows("DISTINCT tuner", "results") == [("finetuned",)]
    columns = "scope, path, original_label"
    assert model.rows(columns, "predictions") == run(animals, backbone=other).rows(columns, "predictions")
    assert all(abs(residual) > 1e-4 for (residual,) in model.rows("image_residual", "priors"))


@pytest.mark.parametrize("file", ["compiled.pt", "compiled.safetensors"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "_orig_mod.module.", ""])
def test_compiled_model_weights_load(workspace, tiny_clip, load_checkpoint, prefix, file):
    uncompiled = resolve_backbone(workspace, fakes.save_random_clip(Path("other"), seed=1), "")
    state = {
        prefix + (name if prefix else name.replace("visual.", "visual._orig_mod.")): tensor
        for name, tensor in load_file(uncompiled.weights).items()
    }
    save_file(state, "compiled.safetensors")
    torch.save({"epoch": 1, "state_dict": state}, "compiled.pt")

    def compute_features(backbone):
        clip = load_clip(backbone, torch.device("cpu"), torch.float32)
        return torch.cat([clip.vision(torch.ones(1, 32, 32, 3)), clip.encode_classes(["cat"], ["{}"])])

    assert torch.equal(compute_features(load_checkpoint(file).backbone), compute_features(uncompiled))
    assert torch.equal(compute_features(resolve_backbone(workspace, tiny_clip, file)), compute_features(uncompiled))


def test_compiled_tuner_loads(backbone, load_checkpoint):
    tuner, state = create_original_state("maple", backbone)
    assert (
        load_checkpoint(save_dassl_run("run", {f"_orig_mod.{name}": value for name, value in state.items()})).tuner.key
        == tuner.key
    )


def test_checkpoint_rejects_different_activation(load_checkpoint):
    fakes.save_random_clip(Path("other"), fakes.TINY_CONFIG | {"quick_gelu": False})
    with pytest.raises(NerpError, match=r"activation .* is gelu, but .* is quick_gelu"):
        load_checkpoint("other")


def test_stored_model_with_unused_pretrained_field_loads(fit, animals):
    fit(train=animals / "train", corrector="none")
    expected = nerp.Classifier.load("model").predict(animals / "test")
    fakes.save_random_clip(Path("other"), seed=1)
    card = json.loads(Path("model/model.json").read_text())
    card["weights"]["pretrained"] = "other/open_clip_model.safetensors"
    Path("model/model.json").write_text(json.dumps(card))
    assert nerp.Classifier.load("model").predict(animals / "test") == expected
