"""Ridge regression on the labelled samples, stacked with the prompts by leave-one-out likelihood."""

from dataclasses import dataclass

import numpy as np
import scipy

from nerp.correctors.pool.samples import Samples
from nerp.utils.arrays import Floats, Mask, subsample_evenly


@dataclass(frozen=True)
class Ridge:
    coefficients: Floats  # [C, D], times the regression's stacking weight
    centre: Floats  # [D]: the mean of the labelled features
    prompt_weight: float  # the prompts' stacking weight; near 0 for uninformative prompts

    @staticmethod
    def fit(samples: Samples, penalty: float, prior_weight: float) -> "Ridge":
        """`prior_weight` is the prior median of the regression's stacking weight; that of the prompts is 1."""
        features = samples.features[samples.labelled]
        labels = samples.labels[samples.labelled]
        coefficients = np.zeros_like(samples.prototypes)
        classes, targets = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            return Ridge(coefficients, coefficients[0], 1.0)

        centre = features.mean(axis=0)
        inputs = features - centre
        counts = np.bincount(targets)
        # Classes are weighted equally, since the number of labels does not indicate a class's frequency.
        sample_weights = (counts.mean() / counts[targets]).astype(np.float32)
        solved = _solve_normal_equations(inputs, sample_weights, penalty * (inputs**2).sum(axis=1).mean() + 1e-6)
        np.add.at(coefficients, labels, solved)
        coefficients[classes] -= coefficients[classes].mean(axis=0)

        # Samples that the prompts were tuned on would overstate the prompts' accuracy.
        rows = subsample_evenly(np.flatnonzero(~samples.trained_on[samples.labelled]))
        leverages = (solved[rows] * inputs[rows]).sum(axis=1, keepdims=True)
        one_hot = targets[rows, None] == np.arange(len(classes))
        held_out_scores = (inputs[rows] @ coefficients[classes].T - leverages * one_hot) / (1 - leverages).clip(1e-3)
        held_out_scores[counts[targets[rows]] == 1] = 0  # a class's only sample cannot be predicted from the others
        prompt_scores = (features[rows] - centre / 2) @ samples.prototypes[classes].T
        scores = np.stack([prompt_scores, held_out_scores], axis=-1)
        prompt_weight, weight = _fit_stacking_weights(scores, one_hot, np.log([1, prior_weight]))
        return Ridge(weight * coefficients, centre, prompt_weight)

    def compute_logits(self, samples: Samples) -> Floats:
        """Return the regression's logits for each candidate of `samples`, [N, K]."""
        products = samples.candidates.compute_products(samples.features, self.coefficients)
        return products - (self.coefficients @ self.centre)[samples.candidates.classes]


def _solve_normal_equations(inputs: Floats, sample_weights: Floats, penalty: float) -> Floats:
    """Return W X (XᵀW X + penalty I)⁻¹, in the dual form if `inputs` has fewer rows than columns."""
    if len(inputs) < inputs.shape[1]:
        return np.linalg.solve(inputs @ inputs.T + np.diag(penalty / sample_weights), inputs)
    weighted = sample_weights[:, None] * inputs
    return weighted @ np.linalg.inv(inputs.T @ weighted + penalty * np.eye(inputs.shape[1], dtype=np.float32))


def _fit_stacking_weights(scores: Floats, one_hot: Mask, prior_means: Floats) -> list[float]:
    """Return the MAP weights of two kinds of `scores` [N, C, 2], under a log-normal prior of unit variance."""

    def compute_loss(log_weights: Floats) -> tuple[float, Floats]:
        log_probabilities = scipy.special.log_softmax(scores @ np.exp(log_weights), axis=1)
        deviations = log_weights - prior_means
        gradient = np.einsum("nc,nck->k", np.exp(log_probabilities) - one_hot, scores) * np.exp(log_weights)
        return deviations @ deviations / 2 - log_probabilities[one_hot].sum(), gradient + deviations

    return np.exp(scipy.optimize.minimize(compute_loss, prior_means, jac=True, bounds=[(-6, 6)] * 2).x).tolist()
