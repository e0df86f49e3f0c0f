"""The base class of tuners: learned tensors, their edits to the two towers, and a loss."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerp.backbones.model import Clip
from nerp.backbones.nn.packing import Pack, pack_prompts
from nerp.backbones.nn.towers import NO_EDITS, Edits, VisionTower
from nerp.backbones.spec import BackboneShape
from nerp.data.classes.prompt_text import ClassText, flatten_class_texts
from nerp.models.tuners.recipe import Recipe, Templates
from nerp.prompts import fill_template
from nerp.utils.hashing import fingerprint

StateDict = Mapping[str, Tensor]


@dataclass(frozen=True)
class Prompts:
    """A tokenized class list. Its C classes have T texts in total."""

    tokens: Tensor
    context_positions: Tensor | None  # [T, n]: the positions of the context tokens
    frozen_features: Tensor | None  # [T, D]: frozen unit features, for the tuners that use a teacher
    text_counts: Sequence[int]  # [C]: the number of texts of each class
    share_prefix: bool

    @cached_property
    def packs(self) -> list[Pack]:
        return pack_prompts(self.tokens, self.context_positions, share_prefix=self.share_prefix)

    def encode_classes(self, clip: Clip, edits: Edits) -> Tensor:
        """Return the unit class features [..., C, D] under `edits`."""
        features = clip.text(self.tokens, replace(edits, packs=self.packs))
        return compute_class_means(F.normalize(features, dim=-1), self.text_counts)

    @cached_property
    def teacher_features(self) -> Tensor:
        """The frozen class features [C, D]."""
        assert self.frozen_features is not None
        return compute_class_means(self.frozen_features, self.text_counts)


class Initializer:
    """Samples initial weights from a private generator, so that jobs in other threads cannot affect them."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def sample_normal(self, *size: int, std: float = 0.02) -> nn.Parameter:
        return nn.Parameter(torch.randn(size, generator=self.generator) * std)

    def create_linear(self, in_features: int, out_features: int) -> nn.Linear:
        """Create a linear layer with PyTorch's default initialization."""
        layer = nn.Linear(in_features, out_features)
        bound = in_features**-0.5
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -bound, bound, generator=self.generator)
        return layer

    def create_identical_linears(self, count: int, in_features: int, out_features: int) -> nn.ModuleList:
        layer = self.create_linear(in_features, out_features)
        return nn.ModuleList(copy.deepcopy(layer) for _ in range(count))


class Tuner(nn.Module):
    name: ClassVar[str]
    recipe_type: ClassVar[type[Recipe]] = Recipe
    tunes_vision: ClassVar[bool] = False
    has_class_tokens: ClassVar[bool] = False  # whether its text edits differ between prompts
    teacher_use: ClassVar[Literal["never", "training", "always"]] = "never"
    original_names: ClassVar[Mapping[str, str]] = {}
    """Maps a pattern of parameter names to their name in the original code's checkpoints."""

    def __init__(self, recipe: Any, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__()
        self.recipe = recipe

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        """Infer recipe values from the keys and shapes of `tensors`, an original checkpoint."""
        return {}

    def to_original_name(self, name: str) -> str:
        pattern = next(pattern for pattern in self.original_names if re.match(pattern, name))
        return re.sub(pattern, self.original_names[pattern], name, count=1)

    @cached_property
    def key(self) -> str:
        """The cache key. It is computed once, so read it only after training."""
        weights = {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}
        return fingerprint(self.name, self.recipe, weights)

    def copy_to(self, device: torch.device) -> Self:
        """Return the tuner on `device` without moving this instance, which jobs on several devices share."""
        return self if device.type == "cpu" else copy.deepcopy(self).to(device)

    def count_required_blocks(self) -> int:
        return 0

    def build_prompts(self, clip: Clip, names: Sequence[ClassText], templates: Templates, *, training: bool) -> Prompts:
        texts, text_counts = flatten_class_texts(names)
        tokens, context_positions = self.tokenize_prompts(clip, texts, templates.tuned[0])
        uses_teacher = self.teacher_use == "always" or (training and self.teacher_use == "training")
        frozen_features = clip.encode_classes(texts, templates.teacher) if uses_teacher else None
        return Prompts(tokens, context_positions, frozen_features, text_counts, share_prefix=not self.has_class_tokens)

    def tokenize_prompts(self, clip: Clip, names: Sequence[str], template: str) -> tuple[Tensor, Tensor | None]:
        return clip.tokenize([fill_template(template, name) for name in names]), None

    def initialize_from_backbone(self, clip: Clip, prompts: Prompts) -> None:
        """Initialize the parameters whose initial values depend on `clip`."""

    def build_text_edits(self, prompts: Prompts) -> Edits:
        return NO_EDITS

    def build_vision_edits(self) -> Edits:
        return NO_EDITS

    def encode_text(self, clip: Clip, prompts: Prompts) -> Tensor:
        return prompts.encode_classes(clip, self.build_text_edits(prompts))

    def build_image_encoder(self, clip: Clip) -> Callable[[Tensor], Tensor]:
        edits = self.build_vision_edits()
        return lambda pixels: clip.vision(pixels, edits)

    def encode_tuned_and_frozen(self, clip: Clip, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of `pixels` under this tuner, and under frozen CLIP."""
        assert isinstance(clip.vision, VisionTower)
        return clip.vision.encode_tuned_and_frozen(pixels, self.build_vision_edits())

    def get_head_weights(self, *, seen: bool) -> tuple[float, ...]:
        """Return the weight of each image feature in the logits. `seen` is true if all classes were trained on."""
        return (1.0,)

    def compute_loss(self, clip: Clip, images: Tensor, labels: Tensor, prompts: Prompts) -> Tensor:
        """Compute the loss of a batch. `images` are pixels if `tunes_vision`, and frozen features otherwise."""
        features = self.build_image_encoder(clip)(images) if self.tunes_vision else images
        return F.cross_entropy(clip.logit_scale * features @ self.encode_text(clip, prompts).T, labels)

    def compute_epoch_weights(self) -> Tensor | None:
        """Return each epoch's weight in the average of the parameters, or None to keep the last epoch."""
        return None


def compute_class_means(features: Tensor, text_counts: Sequence[int]) -> Tensor:
    """Average unit text `features` [..., T, D], in runs of `text_counts`, into unit class features [..., C, D]."""
    if features.shape[-2] == len(text_counts):
        return features
    means = [group.mean(dim=-2) for group in torch.split(features, list(text_counts), dim=-2)]
    return F.normalize(torch.stack(means, dim=-2), dim=-1)


def compute_cosine_distance(features: Tensor, targets: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(features, targets).mean()


def find_key_indices(tensors: StateDict, pattern: str) -> list[int]:
    """Return the distinct integers that the first group of `pattern` matches in the keys of `tensors`, sorted."""
    matches = (re.search(pattern, name) for name in tensors)
    return sorted({int(match[1]) for match in matches if match})
