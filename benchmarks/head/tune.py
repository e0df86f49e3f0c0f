"""Select the pool head's settings: once without each dataset, and once on all.

Each hyperparameter is varied alone around the middle of its three values in `GRID`. It keeps the middle value unless
another improves the utility consistently across datasets: most differences are noise.
"""

import json
from collections import defaultdict
from dataclasses import asdict, replace
from importlib.resources import files

import numpy as np
import tomli_w
from tqdm import tqdm

from benchmarks.head.logistic_models import fit_logistic_models
from benchmarks.head.problems import iter_small_problems
from benchmarks.head.scenarios import sample_episodes
from nerp.correctors.pool.balance import validate_class_balance
from nerp.correctors.pool.fitting import fit_correction
from nerp.correctors.pool.samples import can_fit_head
from nerp.correctors.pool.settings import PoolSettings, load_settings

ALL = "all"
MIN_Z_SCORE = 3
DRAW_COUNT = 1
UNLABELLED_SCENARIOS = ("natural", "long-tail", "dominant/new")
LABELLED_SCENARIOS = ("1-shot+pool", "4-shot+pool", "4-shot+dominant")
# The values of each hyperparameter, and the scenarios that select among them.
GRID = {
    "mean_weight": ((14.0, 20.0, 28.0), UNLABELLED_SCENARIOS),
    "neighbour_weight": ((4.0, 6.0, 9.0), UNLABELLED_SCENARIOS),
    "prior_weight": ((0.5, 1.0, 1.5), UNLABELLED_SCENARIOS),
    "compactness_penalty": ((0.4, 0.6, 0.8), UNLABELLED_SCENARIOS),
    "zero_shot_weight": ((0.4, 0.5, 0.6), UNLABELLED_SCENARIOS),
    "balanced_mean_weight": ((28.0, 36.0, 48.0), ("even", "1-shot+pool", "4-shot+pool")),
    "bias_fraction": ((0.6, 0.8, 1.0), ("even", "1-shot")),
    "sinkhorn_strength": ((0.8, 0.9, 1.0), ("even", "1-shot+pool")),
    "max_imbalance": ((0.035, 0.05, 0.07), (*LABELLED_SCENARIOS, "2-shot+long-tail")),
    "ridge_penalty": ((0.3, 0.6, 1.2), ("4-shot", "4-shot+pool")),
    "ridge_weight": ((4.0, 6.0, 9.0), ("1-shot", "4-shot", "1-shot+pool")),
    "label_weight": ((1.5, 3.0, 6.0), LABELLED_SCENARIOS),
    "max_distance": ((2.0, 3.0, 4.0), ("partial", "dominant/new")),
}


def write_settings(data, problems):
    """Write the settings for all datasets to the package, and the leave-one-out settings to the workspace."""
    middle_values = {name: values[1] for name, (values, _) in GRID.items()}
    # The models are fitted in order, and none depends on its own initial value.
    initial = replace(load_settings(), **middle_values)
    dataset_names = [*dict.fromkeys(problem.dataset_name for problem in problems), ALL]
    settings_by_left_out = fit_logistic_models(problems, dict.fromkeys(dataset_names, initial))
    effects = _measure_effects(problems, settings_by_left_out)
    values = {
        dataset_name: asdict(settings_by_left_out[dataset_name]) | _select_values(effects, dataset_name)
        for dataset_name in dataset_names
    }
    _get_left_out_path(data).write_text(json.dumps(values))
    header = "# Written by `python -m benchmarks.head tune`; settings.py documents each value.\n"
    (files("nerp.correctors.pool") / "settings.toml").write_text(header + tomli_w.dumps(values[ALL]))


def load_left_out_settings(data, dataset_name):
    """Return the settings that were selected without the dataset `dataset_name`."""
    if not _get_left_out_path(data).exists():
        raise SystemExit("Run `python -m benchmarks.head tune` first.")
    values = json.loads(_get_left_out_path(data).read_text())
    return PoolSettings(**values.get(dataset_name, values[ALL]))


def predict_uncalibrated(episode, samples, settings):
    """Predict as `PoolHead` does from filtered `samples`, without the temperature, which changes no label."""
    logits = episode.test_features @ samples.prototypes.T
    if can_fit_head(int(samples.labelled.sum()), samples.pool_size, samples.class_count):
        fractions = validate_class_balance(episode.class_balance, samples.class_count)
        result = fit_correction(samples, settings, fractions, same_mix=episode.same_mix)
        logits = result.correction(logits, episode.test_features)
    return logits.argmax(axis=1)


def _get_left_out_path(data):
    return data.workspace / "benchmark/left-out.json"


def _measure_effects(problems, settings_by_left_out):
    """Return the changes in utility from the middle value, by (hyperparameter, value) and by dataset."""
    effects = defaultdict(lambda: defaultdict(list))
    scenario_names = dict.fromkeys(name for _, names in GRID.values() for name in names)
    for full_problem in tqdm(problems, "Varying hyperparameters"):
        settings = settings_by_left_out[full_problem.dataset_name]
        small_problems = [small for small in iter_small_problems(full_problem) if len(small.dataset.prototypes) == 3]
        for problem in (full_problem, *small_problems):
            for scenario_name in scenario_names:
                episodes = sample_episodes(problem, scenario_name, DRAW_COUNT)
                cases = [(episode, episode.filter_samples(settings)) for episode in episodes]
                if not cases:
                    continue
                reference = _compute_utility(cases, settings)
                for name, (values, selecting_scenarios) in GRID.items():
                    for value in values[::2] if scenario_name in selecting_scenarios else ():
                        utility = _compute_utility(cases, replace(settings, **{name: value}))
                        effects[name, value][problem.dataset_name].append(utility - reference)
    return effects


def _compute_utility(cases, settings):
    """Return the mean gain over the draws. A loss counts four times, so that the worst cases dominate."""
    gain = np.mean(
        [episode.compute_gain(predict_uncalibrated(episode, samples, settings)) for episode, samples in cases]
    )
    return gain if gain > 0 else 4 * gain


def _select_values(effects, left_out):
    selected = {}
    for name, (values, _) in GRID.items():
        z_scores = {values[1]: MIN_Z_SCORE}
        for value in values[::2]:
            means = [
                np.mean(changes) for dataset_name, changes in effects[name, value].items() if dataset_name != left_out
            ]
            z_scores[value] = np.mean(means) / (np.std(means, ddof=1) / len(means) ** 0.5 + 1e-9)
        selected[name] = max(z_scores, key=z_scores.get)
    return selected
