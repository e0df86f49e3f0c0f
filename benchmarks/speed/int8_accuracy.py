"""Accuracy on the suite in int8 and in fp32, before and after correction by the pool head."""

import numpy as np

from benchmarks.accuracy.data import BenchmarkData
from benchmarks.head.data import BACKBONES, load_dataset, read_suite
from benchmarks.head.problems import Problem
from benchmarks.head.scenarios import sample_episodes
from benchmarks.speed.harness import Check
from nerp import PoolHead

SCENARIOS = ("natural", "natural/new", "4-shot", "4-shot+pool")
MAX_POINTS_LOST = 1


def measure_int8_accuracy(config):
    """Yield a line for each dataset. Its features are cached in the workspace, so an interrupted run resumes."""
    data = BenchmarkData(config.data_root.parent, None, config.workspace or config.scratch_directory)
    short_names = {name: short for short, (name, _) in BACKBONES.items()}
    backbone = short_names[config.backbone.removesuffix("-quickgelu")]
    changes = []
    for dataset_name in config.datasets or read_suite(data):
        fp32 = load_dataset(data, backbone, dataset_name)
        int8 = load_dataset(data, backbone, dataset_name, "int8")
        changes.append(_compute_accuracies(int8, dataset_name) - _compute_accuracies(fp32, dataset_name))
        cosines = (fp32.features * int8.features).sum(axis=1)
        agreement = f"mean cosine {cosines.mean():.4f}, minimum {cosines.min():.4f}"
        yield f"{dataset_name}: {agreement}; {_format_changes(changes[-1])}"
    mean = np.mean(changes, axis=0)
    yield f"mean of {len(changes)} datasets, {Check(_format_changes(mean), mean[1:].min() >= -MAX_POINTS_LOST)}"


def _compute_accuracies(encoded, dataset_name):
    """Return the zero-shot accuracy, and then that of each scenario. Both precisions get the same episodes."""

    def score_episode(episode):
        head = PoolHead.fit(episode.features, episode.prototypes, labels=episode.labels)
        return episode.compute_accuracy(head.predict(episode.test_features))

    problem = Problem("", dataset_name, "full", encoded, [], None)
    episodes_by_scenario = [sample_episodes(problem, scenario) for scenario in SCENARIOS]
    corrected = [np.mean([score_episode(episode) for episode in draws]) for draws in episodes_by_scenario]
    return np.array([episodes_by_scenario[0][0].zero_shot_accuracy, *corrected])


def _format_changes(changes):
    pairs = zip(("zero-shot", *SCENARIOS), changes, strict=True)
    return "points gained in int8: " + ", ".join(f"{name} {change:+.2f}" for name, change in pairs)
