"""The paper's calibration: the τ, the δ and the subset of pairs that maximize accuracy on labelled images."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import inf

import numpy as np

from nerp.correctors.nerp.calibration import TAUS, Calibration, compute_z_score, count_grid_outcomes
from nerp.correctors.nerp.candidates import DELTAS, CandidateFlips
from nerp.correctors.nerp.edges import compute_prior_gaps
from nerp.correctors.nerp.priors import PriorTypes
from nerp.utils.arrays import Floats, Ints


def calibrate_as_published(flips: CandidateFlips, priors: Mapping[PriorTypes, Floats], pairs: Ints) -> Calibration:
    """Search δ, τ and `priors` for the highest gain over `flips`, without a significance test.

    A tie resolves to the smaller δ and then the larger τ. τ includes β and is never negative, so the target of a flip
    never has a higher prior than its source.
    """
    if not flips.image_count:
        return Calibration()
    gains = flips.win - flips.loss
    pair_indices = flips.edge // 2
    gaps = {prior_types: compute_prior_gaps(prior, pairs)[flips.edge] for prior_types, prior in priors.items()}

    best_gain = 0.0
    best = Calibration(inf, 0.0, 0.0, *next(iter(priors)), reason="The paper's procedure finds no rule that gains.")
    for delta, tau, prior_types in product(DELTAS.tolist(), TAUS[TAUS >= 0].tolist(), priors):
        allowed = (flips.margin <= delta) & (gaps[prior_types] >= tau)
        is_enabled = np.bincount(pair_indices[allowed], gains[allowed], len(pairs)) > 0
        applied = flips.select_flips(allowed & is_enabled[pair_indices])
        gain = gains[applied].sum()
        if gain > best_gain:
            wins, losses = flips.count_outcomes(applied, pairs.size)
            best_gain = gain
            best = Calibration(
                tau=tau,
                delta=np.where(is_enabled, delta, -inf)[:, None].repeat(2, axis=1),
                text_prior_type=prior_types[0],
                image_prior_type=prior_types[1],
                reason=f"The paper's procedure keeps {is_enabled.sum()} of {len(pairs)} pairs.",
                z_score=compute_z_score(gains[applied]),
                wins=wins,
                losses=losses,
            )
    best_gaps = compute_prior_gaps(priors[best.text_prior_type, best.image_prior_type], pairs)
    return replace(best, image_count=flips.image_count, surface=count_grid_outcomes(flips, best_gaps, 0.0).sum(axis=2))
