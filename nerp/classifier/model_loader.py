"""Locate the weights that a model directory references, and rebuild its tuned model."""

from nerp.backbones.loading.restore import infer_legacy_network, restore_backbone, restore_finetuned
from nerp.classifier.serialization import BackboneReference, SavedModel
from nerp.errors import NerpError
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.registry import TUNERS, create_tuner, get_recipe_type
from nerp.store.workspace import Workspace


def restore_model(saved: SavedModel, weights: BackboneReference, workspace: Workspace) -> TunedModel:
    """Rebuild the model of `saved`. `weights` is the card's reference, with any new location applied."""
    card = saved.card
    network = weights.network or infer_legacy_network(card.weights.backbone, card.weights.pretrained)
    frozen_backbone = restore_backbone(workspace, weights.backbone, weights.pretrained, weights.digest, network)
    backbone = frozen_backbone
    if card.finetuned:
        finetuned = card.finetuned
        backbone = restore_finetuned(workspace, backbone, finetuned.pretrained, finetuned.digest, finetuned.network)

    recipe = get_recipe_type(card.tuner).from_published(card.tuner, None, card.recipe)
    tuner = create_tuner(card.tuner, recipe, backbone).requires_grad_(False) if card.tuner in TUNERS else None
    expected_shapes = {name: tuple(tensor.shape) for name, tensor in tuner.state_dict().items()} if tuner else {}
    saved_shapes = {name: array.shape for name, array in saved.tuner_state.items()}
    if saved_shapes != expected_shapes or (card.tuner == "finetuned") != bool(card.finetuned):
        raise NerpError(f"The model's arrays do not match its tuner {card.tuner!r}; was model.json edited?")
    if tuner:
        import torch

        tuner.load_state_dict({name: torch.tensor(array) for name, array in saved.tuner_state.items()})
    return TunedModel(card.tuner, recipe, backbone, frozen_backbone, tuner)
