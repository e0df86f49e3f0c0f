"""Class priors from the neutral prompt and the mean image, and the intercept. All are in logit units."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from nerp.utils import validation
from nerp.utils.arrays import Floats, normalize_rows

PriorType = Literal["plain", "residual", "none"]
PriorTypes = tuple[PriorType, PriorType]  # the text prior's type and the image prior's type
Intercepts = dict[PriorType, dict[PriorType, float]]  # β by text prior type, then by image prior type

PRIOR_TYPES: tuple[PriorType, ...] = get_args(PriorType)
NO_INTERCEPT: Intercepts = {text_type: dict.fromkeys(PRIOR_TYPES, 0.0) for text_type in PRIOR_TYPES}


@dataclass(frozen=True)
class Priors:
    """The model's input-independent bias towards each class; each field is [C]."""

    text: Floats
    image: Floats
    text_residual: Floats
    image_residual: Floats

    def compute_total(self, text_type: PriorType = "plain", image_type: PriorType = "plain") -> Floats:
        """Return π: the text prior of `text_type` plus the image prior of `image_type`."""
        text_priors = {"plain": self.text, "residual": self.text_residual, "none": np.zeros_like(self.text)}
        image_priors = {"plain": self.image, "residual": self.image_residual, "none": np.zeros_like(self.image)}
        return text_priors[text_type] + image_priors[image_type]


def compute_class_priors(t: Floats, t0: Floats, u: Floats, u0: Floats, v: Floats | None, s: float) -> Priors:
    """Compute the plain and residual priors, in the paper's notation.

    Args:
        t: [C, D], the tuned model's class prototypes.
        t0: [C, D], the zero-shot model's class prototypes.
        u: [D], the tuned model's feature of the neutral prompt.
        u0: [D], the zero-shot model's feature of the neutral prompt.
        v: [D], the feature of the mean image. If None, the image priors are zero.
        s: the logit scale.
    """
    v = np.zeros_like(u) if v is None else v
    return Priors(
        text=s * t @ u0,
        image=s * t0 @ v,
        text_residual=s * t @ (u0 - u),
        image_residual=s * (t0 - t) @ v,
    )


def prior(prototypes: Any, neutral: Any, mean_image: Any = None, *, logit_scale: float = 100.0) -> Floats:
    """Compute NeRP's plain prior π [C] for any model that compares features by cosine similarity.

    Args:
        prototypes: [C, D], the features of the class prompts.
        neutral: [D], the feature of a prompt that names no class, such as "a photo of an object."
        mean_image: [D], the feature of the mean of many images. If None, there is no image prior.
        logit_scale: the factor that converts cosine similarities to logits.
    """
    t = normalize_rows(validation.validate_float_array(prototypes, "prototypes", None, None))
    u = normalize_rows(validation.validate_float_array(neutral, "neutral", t.shape[1]))
    v = None
    if mean_image is not None:
        v = normalize_rows(validation.validate_float_array(mean_image, "mean_image", t.shape[1]))
    s = float(validation.validate_float_array(logit_scale, "logit_scale"))
    return compute_class_priors(t, t, u, u, v, s).compute_total()


def compute_intercept(mean_logits: Floats, prior: Floats) -> float:
    """Return β: the least-squares offset between mean margins μ(i,j) and prior gaps Σ(i,j).

    `mean_logits`, over labelled base images, and `prior` are [C]. Both terms change sign with a
    pair's order, so each pair counts once, ordered so that Σ ≥ 0; a tie counts half in each order.
    """
    if len(prior) < 2:
        return 0.0
    residual = mean_logits - prior
    # A class is first in its pair with each class of lower prior, and second with each class of higher prior.
    sorted_prior = np.sort(prior)
    lower_counts = np.searchsorted(sorted_prior, prior, side="left")
    higher_counts = len(prior) - np.searchsorted(sorted_prior, prior, side="right")
    pair_count = len(prior) * (len(prior) - 1) / 2
    return float(residual @ (lower_counts - higher_counts) / pair_count)


def compute_intercepts(mean_logits: Floats, base_priors: Priors) -> Intercepts:
    """Return β for each combination of a text prior type and an image prior type of `base_priors`."""
    return {
        text_type: {
            image_type: compute_intercept(mean_logits, base_priors.compute_total(text_type, image_type))
            for image_type in PRIOR_TYPES
        }
        for text_type in PRIOR_TYPES
    }
