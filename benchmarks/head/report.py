"""Print the head's gain over zero-shot in every scenario, worst case first, with leave-one-dataset-out settings."""

import json
import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
from tqdm import tqdm

from benchmarks.accuracy.data import format_gain, print_table
from benchmarks.head.scenarios import MIXES, SCENARIOS, sample_episodes
from benchmarks.head.tune import load_left_out_settings, predict_uncalibrated

MAX_LOSS = 3.5
SMALL_PROBLEM_SCENARIOS = (
    *(name for name in SCENARIOS if name.removesuffix("/new") in (*MIXES, "even")),
    *("partial", "1-shot", "4-shot", "1-shot+pool", "4-shot+pool", "2-shot+long-tail"),
)


def print_report(data, problems, scenario_names):
    """All `problems` have the same backbone and group."""
    backbone = problems[0].backbone
    group = problems[0].group
    predict_baseline = runpy.run_path(str(data.shared / "tools/conservative_em.py"))["predict_proba"]
    peer_gains = json.loads(Path(__file__).with_name("peers.json").read_text())["gains"].get(backbone, {})
    summary_rows = []
    detail_rows = []
    dataset_names = list(dict.fromkeys(problem.dataset_name for problem in problems))
    for scenario_name in tqdm(scenario_names, f"{backbone}, {group}"):
        results = defaultdict(list)
        for problem in problems:
            for method, gain in _measure_gains(data, problem, scenario_name, predict_baseline).items():
                results[method].append((problem, gain))
        for method, gains in peer_gains.get(scenario_name, {}).items() if group == "full" else ():
            results[method] = [
                (problem, gains[problem.dataset_name]) for problem in problems if problem.dataset_name in gains
            ]
        for method, pairs in results.items():
            summary_rows.append((scenario_name, method, *_summarize_gains(pairs)))
            gains_by_dataset = _average_by_dataset(pairs)
            detail_rows.append(
                (
                    scenario_name,
                    method,
                    *(format_gain(gains_by_dataset.get(dataset_name)) for dataset_name in dataset_names),
                )
            )

    near_chance = ", ".join(
        dict.fromkeys(problem.dataset_name for problem in problems if problem.dataset.is_near_chance)
    )
    heading = f"{backbone}, {group}: {len(problems)} problems; the worst cases exclude near-chance ones ({near_chance})"
    columns = ("worst dataset", "worst problem", f"problems losing over {MAX_LOSS}", "mean gain")
    print_table(heading, ("scenario", "method", *columns), summary_rows)
    print_table(f"{backbone}, {group}: gain by dataset", ("scenario", "method", *dataset_names), detail_rows)


def _measure_gains(data, problem, scenario_name, predict_baseline):
    """Return each method's mean gain over the draws."""
    settings = load_left_out_settings(data, problem.dataset_name)
    gains = defaultdict(list)
    for episode in sample_episodes(problem, scenario_name):
        samples = episode.filter_samples(settings)
        gains["pool"].append(episode.compute_gain(predict_uncalibrated(episode, samples, settings)))
        if scenario_name in MIXES:  # the baseline labels only the pool itself
            predictions = predict_baseline(episode.features, episode.prototypes).argmax(axis=1)
            gains["baseline"].append(episode.compute_gain(predictions))
    return {method: np.mean(values) for method, values in gains.items()}


def _summarize_gains(pairs):
    informative = [(problem, gain) for problem, gain in pairs if not problem.dataset.is_near_chance]
    gains_by_dataset = _average_by_dataset(informative)
    worst_dataset = min(gains_by_dataset, key=gains_by_dataset.get)
    gains = np.array([gain for _, gain in informative])
    return (
        f"{format_gain(gains_by_dataset[worst_dataset])} ({worst_dataset})",
        format_gain(gains.min()),
        f"{(gains < -MAX_LOSS).sum()} of {len(gains)}",
        format_gain(np.mean([gain for _, gain in pairs])),
    )


def _average_by_dataset(pairs):
    gains = defaultdict(list)
    for problem, gain in pairs:
        gains[problem.dataset_name].append(gain)
    return {dataset_name: np.mean(values) for dataset_name, values in gains.items()}
