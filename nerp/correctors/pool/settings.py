"""The pool head's hyperparameters. `python -m benchmarks.head tune` writes their values to `settings.toml`."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files


@dataclass(frozen=True)
class PoolSettings:
    # The weights of the terms of the E-step, in logits, for a neighbour agreement (Cohen's kappa) of 1.
    mean_weight: float  # of the cosine to a class mean
    neighbour_weight: float  # of the neighbours' class probabilities
    prior_weight: float  # of the log class size
    compactness_penalty: float  # the fraction of its members' mean cosine that is subtracted from a class's score
    zero_shot_weight: float  # of the uncorrected probabilities in the output

    # For a pool whose class balance is known.
    balanced_mean_weight: float
    bias_fraction: float  # the fraction of a class's mean logit that is subtracted as bias
    sinkhorn_strength: float  # 0 leaves the class sizes free; 1 constrains them exactly

    # With labels.
    max_imbalance: float  # the normalized KL divergence from uniform at which the evidence for an even pool is 1/e
    ridge_penalty: float  # relative to the features' total variance
    ridge_weight: float  # the prior median of the ridge regression's weight, for a neighbour agreement of 1
    label_weight: float  # of a labelled sample in its class mean

    max_distance: float  # the distance to the pool that halves its terms, relative to the median neighbour distance

    # Logistic regression coefficients; the last is the intercept.
    outlier_model: list[float]  # over `filtering.compute_sample_statistics`
    unrelated_pool_model: list[float]  # over `filtering.compute_pool_statistics`
    unknown_model: list[float]  # over the z-scores of `ood_detection.compute_statistics`


@cache
def load_settings() -> PoolSettings:
    return PoolSettings(**tomllib.loads(files(__package__).joinpath("settings.toml").read_text(encoding="utf-8")))
