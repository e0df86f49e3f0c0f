"""Measure a default `nerp fit` and `nerp predict` on aerial scenes, with about half of the pool in one broad class."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.accuracy.data import format_gain, print_table
from benchmarks.head.data import PRECISION

BROAD_CLASS = "residential"  # merges the dense, medium and sparse residential classes
OTHER_CLASSES = ("bare land", "church", "commercial", "desert", "industrial", "park", "resort", "school", "port")
BROAD_CLASS_SIZE = 36
OTHER_CLASS_SIZES = (4, 4, 4, 6, 6, 6)  # one for each draw


def print_aerial_gains(data):
    rows = []
    gains = []
    for draw, other_size in enumerate(OTHER_CLASS_SIZES):
        pool_sizes = {BROAD_CLASS: BROAD_CLASS_SIZE} | dict.fromkeys(OTHER_CLASSES, other_size)
        with TemporaryDirectory() as directory:
            original, corrected = _measure_accuracies(data, Path(directory), pool_sizes, np.random.default_rng(draw))
        gains.append(corrected - original)
        rows.append((draw, other_size, f"{original:.1f}", f"{corrected:.1f}", format_gain(gains[-1])))
    rows.append(("mean", "", "", "", format_gain(np.mean(gains))))
    print_table("Aerial scenes", ("draw", "images of each other class", "zero-shot", "corrected", "gain"), rows)


def _measure_accuracies(data, directory, pool_sizes, random):
    """Return the accuracies before and after correction on the remaining images, weighted to the pool's mix."""
    test_labels = {}
    for split in ("pool", "test"):
        (directory / split).mkdir()
    for name, pool_size in pool_sizes.items():
        pattern = f"* {name}/*.jpg" if name == BROAD_CLASS else f"{name}/*.jpg"
        paths = sorted((data.shared / "data/suite/aerial_scenes").glob(pattern))
        for rank, path in enumerate(random.permutation(paths)):
            shutil.copy(path, directory / ("pool" if rank < pool_size else "test"))
            if rank >= pool_size:
                test_labels[path.name] = name
    (directory / "classes.txt").write_text("\n".join(pool_sizes))

    def run_nerp(*arguments):
        options = ["--workspace", data.workspace.resolve(), "--precision", PRECISION]
        command = [Path(sys.executable).with_name("nerp"), *arguments, *options]
        return subprocess.run(command, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout

    run_nerp("fit", "--classes", "classes.txt", "--pool", "pool", "--out", "model")
    predictions = list(csv.DictReader(run_nerp("predict", "model", "test").splitlines()))
    labels = [test_labels[Path(row["path"]).name] for row in predictions]
    weights = [pool_sizes[label] / labels.count(label) for label in labels]
    return [
        100 * np.average(np.array([row[column] for row in predictions]) == labels, weights=weights)
        for column in ("original_label", "label")
    ]
