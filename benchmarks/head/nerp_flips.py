"""Measure NeRP with the text prior and the embedding graph, calibrated on the pool against the head's probabilities."""

import numpy as np

import nerp
from benchmarks.accuracy.data import format_gain, print_table
from benchmarks.head.scenarios import sample_episodes
from benchmarks.head.tune import load_left_out_settings
from nerp.correctors.pool.balance import validate_class_balance
from nerp.correctors.pool.head import fit_head
from nerp.correctors.pool.samples import LOGIT_SCALE

SCENARIO_NAMES = ("long-tail/new", "dominant/new", "natural/new", "even/new", "partial", "half-unrelated")
DRAW_COUNT = 3


def print_nerp_gains(data, problems):
    rows = []
    for scenario_name in SCENARIO_NAMES:
        gains = []
        for problem in problems:
            settings = load_left_out_settings(data, problem.dataset_name)
            neutral = problem.unrelated.prototypes[0]
            episodes = sample_episodes(problem, scenario_name, DRAW_COUNT)
            gains.append(np.mean([_measure_gain(episode, neutral, settings) for episode in episodes]))
        worst = min(gain for gain, problem in zip(gains, problems, strict=True) if not problem.dataset.is_near_chance)
        rows.append((scenario_name, format_gain(worst), format_gain(np.mean(gains))))
    print_table(f"{problems[0].backbone}: NeRP on {len(problems)} datasets", ("scenario", "worst", "mean gain"), rows)


def _measure_gain(episode, neutral, settings):
    prototypes = episode.prototypes
    fractions = validate_class_balance(episode.class_balance, len(prototypes))
    head = fit_head(episode.to_samples(), LOGIT_SCALE, settings, fractions)
    prior = nerp.prior(prototypes, neutral)
    pairs = nerp.look_alikes(prototypes, neutral)
    pool_logits = LOGIT_SCALE * episode.features @ prototypes.T
    calibration = nerp.calibrate(pool_logits, head.predict_proba(episode.features), prior, pairs, add_edges=True)
    test_logits = LOGIT_SCALE * episode.test_features @ prototypes.T
    return episode.compute_gain(nerp.flip(test_logits, prior, [*pairs, *calibration.added], **calibration.rule))
